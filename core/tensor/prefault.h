// Takes page faults, which are half of the time that packing weights takes, to another core.
#pragma once

#include <cstddef>

#include "absl/functional/function_ref.h"

namespace torchd {

// Buffers this large are mapped, so they can use huge pages and go back to the system when freed.
inline constexpr size_t kMappedSize = size_t{2} << 20U;

// Runs `work`, whose mapped buffers are expected to add up to `bytes`. They are cut from one
// mapping, so that nearly all of their pages can be huge.
void RunInOneMapping(size_t bytes, absl::FunctionRef<void()> work);
// The same, while a background thread fills the mapping with pages.
// REQUIRES: `work` does not throw.
void RunWithPrefaulting(size_t bytes, absl::FunctionRef<void()> work);

// Page-aligned memory to release with munmap; null when the system has none left.
void* MapBuffer(size_t size);

}  // namespace torchd
