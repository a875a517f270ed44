// Tells a file that has been written to its end from one whose writer is at work, or has died.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"

#include "core/format/contents.h"

namespace torchd {

// Whether part of the file has never been written, as when it is sized first and filled later. Ask
// before reading the file: the kernel may count a hole that it has cached as data.
bool HasHoles(const std::filesystem::path& path);

// Like OpenFile, but a read fails once the file has been written to. Replacing the file, or
// removing it, does no harm.
absl::StatusOr<SharedBytes> OpenUnchangingFile(const std::filesystem::path& path);

}  // namespace torchd
