#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace torchd {

// The type in which packed layers multiply. Their inputs and outputs are always F32.
enum class Precision : uint8_t { kFp32, kBf16, kInt8 };

// "fp32", "bf16" or "int8".
std::string_view Name(Precision precision);

// Also takes PyTorch's and safetensors' names for these, in any letter case.
std::optional<Precision> PrecisionFromName(std::string_view name);

}  // namespace torchd
