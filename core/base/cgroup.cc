#include "core/base/cgroup.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>

#include "absl/strings/str_split.h"

namespace torchd {
namespace {

int32_t CpuQuotaIn(const std::filesystem::path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return INT32_MAX;
  return static_cast<int32_t>(std::min<int64_t>(quota / period, INT32_MAX));
}

}  // namespace

// A container sees its own group as the root.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    folders.push_back(root / "sys/fs/cgroup" / fields[1]);
    for (const std::filesystem::path& part : std::filesystem::path(fields[2]).relative_path())
      folders.push_back(folders.back() / part);
  }
  return folders;
}

int UsableCpus(const std::filesystem::path& root) {
  cpu_set_t mask;
  int cpus = sched_getaffinity(0, sizeof(mask), &mask) == 0
                 ? CPU_COUNT(&mask)
                 : static_cast<int>(std::thread::hardware_concurrency());
  for (const std::filesystem::path& folder : CgroupFolders(root))
    cpus = std::min(cpus, CpuQuotaIn(folder));
  return std::max(1, cpus);
}

int64_t MemoryLimitIn(const std::filesystem::path& folder) {
  int64_t limit = 0;
  if (!(std::ifstream(folder / "memory.max") >> limit))
    std::ifstream(folder / "memory.limit_in_bytes") >> limit;
  // cgroup v1 reports "no limit" as a number close to INT64_MAX.
  return limit > 0 && limit < INT64_MAX / 2 ? limit : INT64_MAX;
}

int64_t MemoryUsedIn(const std::filesystem::path& folder) {
  int64_t used = 0;
  const bool is_first_version = !(std::ifstream(folder / "memory.current") >> used);
  if (is_first_version) std::ifstream(folder / "memory.usage_in_bytes") >> used;
  const std::string prefix = is_first_version ? "total_" : "";
  std::ifstream stat(folder / "memory.stat");
  std::string key;
  for (int64_t bytes = 0; stat >> key >> bytes;) {
    if (key == prefix + "active_file" || key == prefix + "inactive_file") used -= bytes;
  }
  return std::max<int64_t>(used, 0);
}

}  // namespace torchd
