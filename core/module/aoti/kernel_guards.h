// Keeps a package's kernels from ending the process on bad values. Internal to core/module/aoti.
#pragma once

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace torchd {

// Three things in generated code are fatal as they stand:
//  - A kernel throws when an index, such as a token id, is out of range. Inside an OpenMP region
//    that is std::terminate.
//  - Truncating integer division by zero is SIGFPE.
//  - Flooring division reports a zero through one pointer that all threads and packages set.
// Thread-safe.
class KernelGuards {
 public:
  // Loads the library. Both live for good. May throw.
  static absl::StatusOr<const KernelGuards*> For(const std::filesystem::path& library);

  // False if it has any that do not use GCC's OpenMP interface.
  bool covers_parallel_kernels() const { return covers_parallel_kernels_; }

  // `run` calls into the library. After a fault it goes on, on meaningless values and without its
  // remaining parallel kernels, and the fault is the result.
  absl::Status Run(absl::FunctionRef<void()> run) const;

 private:
  bool covers_parallel_kernels_ = false;
  bool runs_alone_ = false;        // it has a flooring division whose divisor may be zero
  void* division_flag_ = nullptr;  // this library's own copy of that pointer
  mutable absl::Mutex alone_;
};

}  // namespace torchd
