#pragma once

#include <filesystem>
#include <memory>

#include "core/base/status.h"
#include "core/store/file_system.h"
#include "core/store/store.h"

namespace torchd {

// A store in a folder of ordinary files, locked while it is open. Clears away what a crash left.
// REQUIRES: the store outlives its staged blobs.
absl::StatusOr<std::unique_ptr<Store>> OpenLocalStore(
    const std::filesystem::path& folder,
    std::shared_ptr<FileSystem> files = std::make_shared<FileSystem>());

}  // namespace torchd
