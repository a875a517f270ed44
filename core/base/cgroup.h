// The CPU and memory limits of the process's control groups (cgroup v1 or v2).
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace torchd {

// The CPUs that this process can keep busy: the smaller of its affinity mask and its cgroup quota
// (rounded down), and at least 1. `root` stands for "/".
int UsableCpus(const std::filesystem::path& root = "/");

// The folders of the process's cgroups and of their ancestors, whose limits apply too.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root);

// INT64_MAX if the group sets no limit.
int64_t MemoryLimitIn(const std::filesystem::path& folder);

// The cgroup's memory use, excluding page cache, which the kernel would evict first.
int64_t MemoryUsedIn(const std::filesystem::path& folder);

}  // namespace torchd
