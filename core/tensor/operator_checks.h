// Checks the arguments on which LibTorch's operators would end the process or read outside their
// tensors, so that such a request fails alone.
#pragma once

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace torchd {

// Puts the checks before the operators in the dispatcher, for the whole process. Thread-safe, and
// may be called again.
void InstallOperatorChecks();

// For code that does not go through the dispatcher. They throw what the checks there do.
void CheckDivision(int64_t dividend, int64_t divisor);
void CheckBags(const at::Tensor& indices, const at::Tensor& offsets, bool has_last_offset);

}  // namespace torchd
