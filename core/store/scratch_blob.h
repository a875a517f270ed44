// Files that last no longer than the process.
#pragma once

#include <memory>
#include <string>

#include "core/base/status.h"
#include "core/store/store.h"

namespace torchd {

// Stages a blob in an unlinked file in $TMPDIR, or in memory if that folder is not writable. The
// file lives as long as the blob or any source that was opened from it.
absl::StatusOr<std::unique_ptr<StagedBlob>> StageInScratch(std::string name);

}  // namespace torchd
