// The limits that the process's control groups set, in either version.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace torchd {

// The CPUs that this process can keep busy: the smaller of its affinity mask and its cgroup quota
// (rounded down), and at least 1. `root` stands for "/".
int UsableCpus(const std::filesystem::path& root = "/");

// The folders of its groups and of their ancestors, whose limits bind too. `root` stands for "/".
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root);

// INT64_MAX if the group sets no limit.
int64_t MemoryLimitIn(const std::filesystem::path& folder);

// Without the files that are only cached, which the kernel would drop first.
int64_t MemoryUsedIn(const std::filesystem::path& folder);

}  // namespace torchd
