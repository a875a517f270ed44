// Floating-point elements of every width, without LibTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/format/dtype.h"

namespace torchd {

// The value of one element. REQUIRES: `dtype` is of class kFloat.
double DecodeFloat(DType dtype, uint64_t bits);

// Rounds to nearest, ties to even; nullopt if `value` is out of range for `dtype`.
// REQUIRES: `dtype` is of class kFloat.
std::optional<uint64_t> EncodeFloat(DType dtype, double value);

// From best to worst.
enum class Finiteness : uint8_t { kFinite, kHasInfinity, kHasNan };

// Looks at every element of a tensor's data. Integer types are finite.
Finiteness ScanFiniteness(DType dtype, std::string_view data);

}  // namespace torchd
