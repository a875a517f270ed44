// Keeps a package's kernels from ending the process on bad values. Internal to core/module/aoti.
#pragma once

#include <filesystem>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"

namespace torchd {

// Three things in generated code are fatal as they stand:
//  - A kernel throws when an index, such as a token id, is out of range. Inside an OpenMP region
//    that is std::terminate.
//  - Truncating integer division by zero is SIGFPE.
//  - Flooring division reports a zero through one pointer that all threads and packages set.
// Thread-safe.
class KernelGuards {
 public:
  // Loads the library. Neither it nor the result is ever freed. May throw.
  static absl::StatusOr<const KernelGuards*> For(const std::filesystem::path& library);

  // False if the library has parallel kernels that do not use GCC's OpenMP interface.
  bool covers_parallel_kernels() const { return covers_parallel_kernels_; }

  // Calls `run`, which calls into the library, and returns any fault. After a fault, `run`
  // continues on meaningless values and skips its remaining parallel kernels.
  absl::Status Run(absl::FunctionRef<void()> run) const;

 private:
  bool covers_parallel_kernels_ = false;
  bool runs_alone_ = false;        // a flooring division may have a zero divisor
  void* division_flag_ = nullptr;  // the library's private copy of the shared pointer
  mutable absl::Mutex alone_;
};

}  // namespace torchd
