#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "core/kernels/loan.h"

namespace torchd {

// Lends all the cores to a run that has the daemon to itself, and recalls them when another starts.
// Thread-safe.
class IdleCores {
 public:
  // With 0, nothing is lent.
  explicit IdleCores(int threads);

  // One run, on the calling thread.
  class Turn {
   public:
    // `last_run_ns` is how long the model's runs have lately taken, and is updated.
    Turn(IdleCores& cores, std::atomic<int64_t>& last_run_ns);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    IdleCores& cores_;
    std::atomic<int64_t>& last_run_ns_;
    int64_t started_ns_ = 0;
    std::optional<CoreLoan> loan_;
  };

 private:
  const int threads_;
  std::atomic<int> running_ = 0;
  std::atomic<int64_t> contended_ns_ = 0;  // when two runs last overlapped
  std::atomic<bool> recalled_ = false;
};

}  // namespace torchd
