#pragma once

#include <filesystem>
#include <string>

#include "absl/time/time.h"

namespace torchd {

// What stat says about a file, through any links; empty for one that is absent.
std::string StampOf(const std::filesystem::path& path);

// The part of the stamp that changes when the file is written or replaced, but not on chmod, nor
// when the file system is mounted again.
std::string LastWriteOf(const std::filesystem::path& path);

// The absolute path with no links in it; empty if the file is absent.
std::string Resolved(const std::filesystem::path& path);

// When the file, or the link to it, was put there or last changed. A copy cannot preserve this.
absl::Time ChangedAt(const std::filesystem::path& path);

// Whether a process on this machine has the file open for writing. The kernel tells only the file's
// owner, or one with CAP_LEASE; for anyone else this is false.
bool IsOpenForWriting(const std::filesystem::path& path);

}  // namespace torchd
