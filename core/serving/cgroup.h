// The limits that the process's control groups set, in either version.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace torchd {

// The folders of its groups and of their ancestors, whose limits bind too. `root` stands for "/".
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root);

// Each is the largest value of its type if the group sets no limit.
int32_t CpuQuotaIn(const std::filesystem::path& folder);
int64_t MemoryLimitIn(const std::filesystem::path& folder);

// Without the files that are only cached, which the kernel would drop first.
int64_t MemoryUsedIn(const std::filesystem::path& folder);

}  // namespace torchd
