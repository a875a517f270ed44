#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace torchd {

// The type in which packed layers multiply. Their inputs and outputs are always F32.
enum class Precision : uint8_t {
  kFp32,
  kBf16,
  kInt8,
  kInt7,  // what a config's int8 means on a CPU without VNNI: the weights have only 7 bits
  kInt8WithoutBf16,  // a config's int8 with VNNI but no BF16: attention stays in F32
  kAuto,             // only in a config
};

// Such as "fp32".
std::string_view Name(Precision precision);

// Also takes PyTorch's and safetensors' names for these, in any letter case.
std::optional<Precision> PrecisionFromName(std::string_view name);

// Whether this CPU can run packed layers in that precision.
bool CpuSupports(Precision precision);

}  // namespace torchd
