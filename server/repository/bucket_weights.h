// A folder's new module takes its first weights from its source, also when that is in a bucket.
#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

#include "server/bucket/bucket.h"
#include "server/folder/contents.h"

namespace torchd {

// Gives `contents` the source's newest checkpoint, after skipping the `skipped` newest. Returns
// false if there is none. `last` is the checkpoint that the model took before.
absl::StatusOr<bool> FetchBucketWeights(const std::shared_ptr<S3>& s3, const Followed& last,
                                        size_t skipped, Store& store, FolderContents& contents);

}  // namespace torchd
