// Lends idle cores to one run.
#pragma once

#include <atomic>

namespace torchd {

// While a loan exists, the calling thread's operators use `threads` threads, until `recalled` is
// set.
class CoreLoan {
 public:
  CoreLoan(int threads, const std::atomic<bool>& recalled);
  CoreLoan(const CoreLoan&) = delete;
  CoreLoan& operator=(const CoreLoan&) = delete;
  ~CoreLoan();

  // Starts the OpenMP threads in advance, so that the first loan does not wait for them.
  static void StartThreads(int threads);

  // Ends the calling thread's loan if it has been recalled. Packed layers call this as they start.
  static void ReturnIfRecalled();

 private:
  const int own_threads_;
  const std::atomic<bool>& recalled_;
};

}  // namespace torchd
