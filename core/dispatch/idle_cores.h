#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/time/clock_interface.h"

#include "core/kernels/loan.h"

namespace torchd {

// Lends all the cores to a run that has the daemon to itself, and recalls them when another starts.
// Thread-safe.
class IdleCores {
 public:
  // With 0, nothing is lent.
  explicit IdleCores(int threads, absl::Clock& clock = absl::Clock::GetRealClock());

  // One run, on the calling thread.
  class Run {
   public:
    // `last_run_ns` is how long the model's runs have lately taken, and is updated.
    Run(IdleCores& cores, std::atomic<int64_t>& last_run_ns);
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    ~Run();

   private:
    IdleCores& cores_;
    std::atomic<int64_t>& last_run_ns_;
    int64_t started_ns_ = 0;
    std::optional<CoreLoan> loan_;
  };

 private:
  const int threads_;
  absl::Clock& clock_;
  std::atomic<int> running_ = 0;
  std::atomic<int64_t> contended_ns_ = 0;  // when two runs last overlapped
  std::atomic<bool> recalled_ = false;
};

}  // namespace torchd
