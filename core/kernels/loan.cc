#include "core/kernels/loan.h"

#include <dlfcn.h>
#include <omp.h>

namespace torchd {
namespace {

thread_local const CoreLoan* current_loan = nullptr;

// at::set_num_threads would also empty LibTorch's cache of oneDNN primitives.
void UseThreads(int count) {
  static const auto set_for_mkl =
      reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
  omp_set_num_threads(count);
  if (set_for_mkl != nullptr) set_for_mkl(count);
}

// By default LLVM's OpenMP threads spin for 200 ms after their work, on cores that others need.
void SpinBriefly() {
  static const auto set_milliseconds =
      reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "kmp_set_blocktime"));
  if (set_milliseconds != nullptr) set_milliseconds(1);
}

}  // namespace

void CoreLoan::StartThreads(int threads) {
  SpinBriefly();
#pragma omp parallel num_threads(threads)
  {
#pragma omp barrier
  }
}

CoreLoan::CoreLoan(int threads, const std::atomic<bool>& recalled)
    : own_threads_(omp_get_max_threads()), recalled_(recalled) {
  SpinBriefly();
  UseThreads(threads);
  current_loan = this;
}

CoreLoan::~CoreLoan() {
  current_loan = nullptr;
  UseThreads(own_threads_);
}

void CoreLoan::ReturnIfRecalled() {
  if (current_loan == nullptr || !current_loan->recalled_.load(std::memory_order_relaxed)) return;
  UseThreads(current_loan->own_threads_);
  current_loan = nullptr;
}

}  // namespace torchd
