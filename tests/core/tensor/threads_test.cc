#include "core/tensor/threads.h"

#include <sched.h>

#include <fstream>
#include <latch>
#include <thread>

#include "ATen/Parallel.h"
#include "absl/time/clock.h"

#include "core/base/cgroup.h"
#include "core/dispatch/idle_cores.h"
#include "core/tensor/background_pool.h"
#include "core/tensor/pacer.h"
#include "tests/support/fake_clock.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

int CpusGiven(std::initializer_list<std::pair<const char*, const char*>> files) {
  const TempFolder root;
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << content;
  }
  return UsableCpus(root.path());
}

TEST(ThreadsTest, TheTightestQuotaAboveTheProcessCounts) {
  const int cores = CpusGiven({});
  if (cores < 2) GTEST_SKIP() << "needs two cores";
  const std::pair v2 = {"proc/self/cgroup", "0::/pods/one\n"};
  EXPECT_EQ(CpusGiven({v2, {"sys/fs/cgroup/pods/one/cpu.max", "max 100000\n"}}), cores);
  EXPECT_EQ(CpusGiven({v2, {"sys/fs/cgroup/pods/cpu.max", "150000 100000\n"}}), 1);
  EXPECT_EQ(CpusGiven({v2, {"sys/fs/cgroup/cpu.max", "20000 100000\n"}}), 1);
  EXPECT_EQ(CpusGiven({{"proc/self/cgroup", "4:cpu,cpuacct:/docker/abc\n"},
                       {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n"},
                       {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"}}),
            1);
}

TEST(ThreadsTest, TheAffinityMaskCounts) {
  std::thread([] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(UsableCpus(), 1);
  }).join();
}

TEST(ThreadsTest, AThreadKeepsItsOperatorThreadsWhenAnotherSetsItsOwn) {
  std::thread([] {
    SetOperatorThreads(2);
    std::thread(SetOperatorThreads, 1).join();
    EXPECT_EQ(at::get_num_threads(), 2);
  }).join();
}

TEST(ThreadsTest, PacedWorkUsesIdleTimeUntilItGetsNone) {
  const auto set_policy = [](int policy) {
    const sched_param none{};
    return sched_setscheduler(0, policy, &none) == 0;
  };
  bool can_leave_idle = false;
  std::thread([&] { can_leave_idle = set_policy(SCHED_IDLE) && set_policy(SCHED_OTHER); }).join();
  if (!can_leave_idle) GTEST_SKIP() << "needs CAP_SYS_NICE";
  const auto comes_to = [](int policy, absl::Duration rest) {
    const absl::Time deadline = absl::Now() + absl::Seconds(60);
    while (sched_getscheduler(0) != policy && absl::Now() < deadline) absl::SleepFor(rest);
    return absl::Now() < deadline;
  };
  {
    const Paced paced;
    EXPECT_TRUE(comes_to(SCHED_IDLE, absl::ZeroDuration()));
    EXPECT_TRUE(comes_to(SCHED_OTHER, absl::Milliseconds(10)));
    EXPECT_TRUE(comes_to(SCHED_IDLE, absl::ZeroDuration()));
    // Such as a helper that hashes one chunk of an upload, which is too short to be judged.
    bool starts_idle = false;
    for (int tries = 0; tries < 20 && !starts_idle && comes_to(SCHED_IDLE, absl::ZeroDuration());
         ++tries) {
      std::thread([&] {
        const Paced helper;
        starts_idle = sched_getscheduler(0) == SCHED_IDLE;
      }).join();
    }
    EXPECT_TRUE(starts_idle);
  }
  EXPECT_EQ(sched_getscheduler(0), SCHED_OTHER);
}

TEST(ThreadsTest, CoresAreLentToASlowModelButNotAfterOneSlowRun) {
  std::thread([] {
    SetOperatorThreads(1);
    FakeClock clock;
    IdleCores cores(2, clock);
    std::atomic<int64_t> run_ns = 20'000;
    const auto threads_of_slow_run = [&] {
      const IdleCores::Run run(cores, run_ns);
      clock.Advance(absl::Milliseconds(2));
      return at::get_num_threads();
    };
    for (const int expected : {1, 1, 1, 2}) EXPECT_EQ(threads_of_slow_run(), expected);
  }).join();
}

int ThreadsNamed(std::string_view name) {
  int count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string found;
    std::ifstream(task.path() / "comm") >> found;
    if (found == name) ++count;
  }
  return count;
}

TEST(ThreadsTest, APoolShrinksAfterABurstAndGrowsAgain) {
  constexpr int kTasks = 8;
  BackgroundPool pool("burst", kTasks);
  for (int burst = 0; burst < 2; ++burst) {
    const auto all_running = std::make_shared<std::latch>(kTasks + 1);
    for (int i = 0; i < kTasks; ++i) pool.Post([all_running] { all_running->arrive_and_wait(); });
    all_running->arrive_and_wait();
    const absl::Time deadline = absl::Now() + absl::Seconds(60);
    while (ThreadsNamed("burst") > 1 && absl::Now() < deadline)
      absl::SleepFor(absl::Milliseconds(50));
    EXPECT_EQ(ThreadsNamed("burst"), 1);
  }
}

}  // namespace
}  // namespace torchd::test
