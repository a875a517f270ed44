#pragma once

#include <cstddef>

#include "absl/time/time.h"

namespace torchd {

// Measures how fast a queue drains while it has a backlog. A measurement includes the effects of
// batching, the number of workers and the other models. Not thread-safe.
class BacklogPace {
 public:
  // Call when a job enters an empty queue. Discards an old measurement, which could otherwise cause
  // the refusal of the very jobs that would correct it.
  void NoteFirstJob(absl::Time now) {
    if (now - last_measured_ > kMemory) *this = {};
    was_backlogged_ = false;
  }

  void NoteTake(absl::Time now, size_t jobs) {
    if (was_backlogged_) {
      time_ += now - last_take_;
      jobs_ += static_cast<double>(jobs);
      ++takes_;
      last_measured_ = now;
    }
    if (takes_ >= kMostTakes) {
      time_ /= 2;
      jobs_ /= 2;
      takes_ /= 2;
    }
    last_take_ = now;
    was_backlogged_ = true;
  }

  // Estimates the time until a new job is answered. Zero if there are too few measurements.
  absl::Duration Wait(size_t waiting_jobs, size_t running_batches) const {
    if (takes_ < kFewestTakes || waiting_jobs == 0) return absl::ZeroDuration();
    return (time_ / jobs_ * waiting_jobs) + (time_ / takes_ * (running_batches + 1));
  }

 private:
  static constexpr int kFewestTakes = 8;
  static constexpr int kMostTakes = 128;
  static constexpr absl::Duration kMemory = absl::Seconds(5);

  absl::Time last_take_;
  bool was_backlogged_ = false;  // continuously since `last_take_`
  absl::Time last_measured_;
  absl::Duration time_;
  double jobs_ = 0;
  int takes_ = 0;
};

}  // namespace torchd
