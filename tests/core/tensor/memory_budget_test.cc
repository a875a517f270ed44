#include "core/tensor/memory_budget.h"

#include <fstream>
#include <future>

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using absl::StatusCode;

class MemoryBudgetTest : public testing::Test {
 protected:
  void Write(const std::string& name, std::string_view content) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    std::ofstream(root_.path() / name) << content;
  }

  // A pod of 2,000 bytes that uses 900, of which 300 are cached files. So 1,300 are left.
  void WritePod() const {
    Write("proc/self/cgroup", "0::/pod/container\n");
    Write("sys/fs/cgroup/pod/container/memory.max", "max\n");
    Write("sys/fs/cgroup/pod/container/memory.stat", "anon 1\n");
    Write("sys/fs/cgroup/pod/memory.max", "2000\n");
    Write("sys/fs/cgroup/pod/memory.current", "900\n");
    Write("sys/fs/cgroup/pod/memory.stat",
          "anon 500\nfile 400\ninactive_file 200\nactive_file 100\n");
  }

  MemoryBudget Budget(std::function<void()> free_up = [] {}) const {
    return {{.root = root_.path()}, std::move(free_up)};
  }

  TempFolder root_;
};

TEST_F(MemoryBudgetTest, AnAncestorsLimitBindsAndCachedFilesDoNotCount) {
  EXPECT_THAT(Budget().Reserve(uint64_t{1} << 60U), IsOk());
  WritePod();
  EXPECT_THAT(Budget().Reserve(1300), IsOk());
  EXPECT_THAT(Budget().Reserve(1301), Fails(StatusCode::kResourceExhausted, "leaves 1.3 KiB"));
}

TEST_F(MemoryBudgetTest, TheFirstVersionOfCgroupsIsReadToo) {
  Write("proc/self/cgroup", "4:memory:/docker/abc\n1:cpu:/\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n");
  Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 7\ntotal_inactive_file 300\n");
  MemoryBudget budget = Budget();
  EXPECT_EQ(budget.max_tensor_bytes(), INT64_MAX);
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n");
  EXPECT_THAT(budget.Reserve(1300), IsOk());
  EXPECT_THAT(budget.Reserve(1301), Fails(StatusCode::kResourceExhausted, "limit"));
}

TEST_F(MemoryBudgetTest, WhatIsBeingFreedIsWaitedFor) {
  WritePod();
  EXPECT_THAT(Budget([&] { Write("sys/fs/cgroup/pod/memory.current", "300"); }).Reserve(1900),
              IsOk());
}

TEST_F(MemoryBudgetTest, TwoLoadsCannotBothHaveTheSameRoom) {
  WritePod();
  MemoryBudget budget = Budget();
  MemoryBudget::Reservation first = budget.Reserve(1000).value();
  auto second = std::async(std::launch::async, [&] { return budget.Reserve(1000).status(); });
  EXPECT_EQ(second.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  Write("sys/fs/cgroup/pod/memory.current", "1900");
  first.reset();
  EXPECT_THAT(second.get(), Fails(StatusCode::kResourceExhausted, "leaves 300"));
}

}  // namespace
}  // namespace torchd::test
