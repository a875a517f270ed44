// Files that last no longer than the process.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

#include "core/store/store.h"

namespace torchd {

// A nameless file in $TMPDIR, or in memory if that folder cannot be written. What its Open gives
// keeps the file alive.
absl::StatusOr<std::unique_ptr<StagedBlob>> StageInScratch(std::string name);

}  // namespace torchd
