#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace torchd {

// What stat says about a file, through any links; empty for one that is absent.
std::string StampOf(const std::filesystem::path& path);

std::optional<absl::Time> ModifiedAt(const std::filesystem::path& path);

// When the file, or the link to it, was put there or last changed. A copy cannot preserve this.
absl::Time ChangedAt(const std::filesystem::path& path);

}  // namespace torchd
