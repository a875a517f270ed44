// A folder's new module takes its first weights from its source, also when that is in a bucket.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

#include "server/bucket/bucket.h"
#include "server/folder/contents.h"

namespace torchd {

// Gives `source` the newest checkpoint there but `skipped`. False if there is none. `last` is the
// one that the model took before.
absl::StatusOr<bool> FetchBucketWeights(const std::shared_ptr<S3>& s3, const Followed& last,
                                        size_t skipped, Store& store, FolderContents& contents);

}  // namespace torchd
