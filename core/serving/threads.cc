#include "core/serving/threads.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include "ATen/Parallel.h"
#include "absl/base/no_destructor.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_split.h"
#include "c10/util/Exception.h"

namespace torchd {
namespace {

using Path = std::filesystem::path;

// LibTorch would write them to standard error itself, in a form of its own.
class LoggedWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    ABSL_LOG_EVERY_N_SEC(WARNING, 1) << "LibTorch: " << warning.msg();
  }
};

constexpr int kBackgroundNiceness = 10;

int64_t QuotaIn(const Path& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : INT32_MAX;
}

// Any ancestor's quota binds too, and a container sees its own group as the root.
int64_t CgroupQuota(const Path& root) {
  int64_t quota = INT32_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    Path folder = root / "sys/fs/cgroup" / fields[1];
    quota = std::min(quota, QuotaIn(folder));
    for (const Path& part : Path(fields[2]).relative_path())
      quota = std::min(quota, QuotaIn(folder /= part));
  }
  return quota;
}

}  // namespace

int UsableCpus(const Path& root) {
  cpu_set_t mask;
  const int64_t cores = sched_getaffinity(0, sizeof(mask), &mask) == 0
                            ? CPU_COUNT(&mask)
                            : static_cast<int>(std::thread::hardware_concurrency());
  return static_cast<int>(std::max<int64_t>(1, std::min(cores, CgroupQuota(root))));
}

void SetOperatorThreads(int count) {
  // Without these, the thread would later take on the last value that was set anywhere.
  at::get_num_threads();
  at::internal::lazy_init_num_threads();
  at::set_num_threads(count);
  static absl::NoDestructor<LoggedWarnings> warnings;
  c10::WarningUtils::set_warning_handler(warnings.get());
}

void BecomeBackgroundThread() {
  // From the main thread's, as one background thread can start another.
  setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, getpid()) + kBackgroundNiceness);
  SetOperatorThreads(1);
}

}  // namespace torchd
