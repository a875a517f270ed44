// Rejects arguments that would make one of LibTorch's operators crash or read out of bounds, so
// that only the request fails.
#pragma once

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace torchd {

// Registers the checks in LibTorch's dispatcher, and turns TF32 off, for the whole process.
// Thread-safe and idempotent.
void InstallOperatorChecks();

// The same checks, for code that bypasses the dispatcher. They throw on failure.
void CheckDivision(int64_t dividend, int64_t divisor);
void CheckBags(const at::Tensor& indices, const at::Tensor& offsets, bool has_last_offset);

}  // namespace torchd
