// A folder's new module takes its first weights from its source, also when that is in a bucket.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

#include "core/serving/model.h"
#include "server/bucket/bucket.h"

namespace torchd {

// Whether taking in `source` would otherwise serve the folder's own weights for a while.
bool NeedsBucketWeights(const Model& model, const absl::StatusOr<FolderContents>& source,
                        bool asked);

// Gives `source` the newest checkpoint there but `skipped`. False if there is none. `last` is the
// one that the model took before.
absl::StatusOr<bool> FetchBucketWeights(const std::shared_ptr<S3>& s3, const Followed& last,
                                        size_t skipped, Store& store, FolderContents& source);

}  // namespace torchd
