#pragma once

#include <cstdint>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace torchd::cli {

// Draws on standard error if that is a terminal, and erases itself at the end.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void Update(uint64_t done, uint64_t total);

 private:
  const absl::Time start_ = absl::Now();
  absl::Time drawn_ = absl::InfinitePast();
};

}  // namespace torchd::cli
