#include "core/dispatch/idle_cores.h"

#include <pthread.h>

#include <algorithm>
#include <thread>

namespace torchd {
namespace {

// A shorter run loses more by waking threads than it gains.
constexpr int64_t kMinLentRunNs = 500'000;

// Limits how fast the run time estimate grows, so that one preempted run does not earn a fast model
// a loan.
constexpr int64_t kMaxGrowth = 4;

// A run that shares a core with a lent thread slows both. So cores are lent only after a quiet
// period with no overlapping runs: kQuietRuns times the run time, clamped to these bounds.
constexpr int64_t kQuietRuns = 16;
constexpr int64_t kMinQuietNs = 100'000'000;
constexpr int64_t kMaxQuietNs = 2'000'000'000;

}  // namespace

IdleCores::IdleCores(int threads, absl::Clock& clock) : threads_(threads), clock_(clock) {
  if (threads < 2) return;
  // LLVM's OpenMP pools its threads, so every loan reuses the threads started here. They inherit
  // the name of the thread that starts them.
  std::thread([threads] {
    pthread_setname_np(pthread_self(), "torchd-lent");
    CoreLoan::StartThreads(threads);
  }).join();
}

IdleCores::Run::Run(IdleCores& cores, std::atomic<int64_t>& last_run_ns)
    : cores_(cores), last_run_ns_(last_run_ns) {
  if (cores.threads_ == 0) return;
  started_ns_ = absl::ToUnixNanos(cores_.clock_.TimeNow());
  const int64_t expected = last_run_ns.load(std::memory_order_relaxed);
  const int64_t quiet = std::clamp(kQuietRuns * expected, kMinQuietNs, kMaxQuietNs);
  if (cores.running_++ > 0) {
    cores.contended_ns_.store(started_ns_, std::memory_order_relaxed);
    if (!cores.recalled_) cores.recalled_ = true;
  } else if (expected >= kMinLentRunNs && started_ns_ - cores.contended_ns_ > quiet) {
    cores.recalled_ = false;
    if (cores.running_ == 1) loan_.emplace(cores.threads_, cores.recalled_);
  }
}

IdleCores::Run::~Run() {
  if (cores_.threads_ == 0) return;
  const int64_t now = absl::ToUnixNanos(cores_.clock_.TimeNow());
  const int64_t before = last_run_ns_.load(std::memory_order_relaxed);
  // A run that a loan has made short would be long again without it.
  const int64_t taken = (now - started_ns_) * (loan_ ? 2 : 1);
  last_run_ns_.store(before > 0 ? std::min(taken, kMaxGrowth * before) : taken,
                     std::memory_order_relaxed);
  if (--cores_.running_ > 0) cores_.contended_ns_.store(now, std::memory_order_relaxed);
}

}  // namespace torchd
