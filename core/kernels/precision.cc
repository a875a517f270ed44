#include "core/kernels/precision.h"

#include <array>

#include "absl/strings/match.h"

namespace torchd {
namespace {

// Indexed by Precision.
constexpr std::array<std::array<std::string_view, 3>, 6> kPrecisionNames = {
    {{"fp32", "f32", "float32"},
     {"bf16", "bfloat16", "bf16"},
     {"int8", "i8", "qint8"},
     {"int7", "int7", "int7"},
     {"int8", "int8", "int8"},
     {"auto", "auto", "auto"}}};

}  // namespace

std::string_view Name(Precision precision) {
  return kPrecisionNames[static_cast<size_t>(precision)][0];
}

std::optional<Precision> PrecisionFromName(std::string_view name) {
  for (size_t i = 0; i < kPrecisionNames.size(); ++i) {
    for (const std::string_view known : kPrecisionNames[i]) {
      if (absl::EqualsIgnoreCase(name, known)) return static_cast<Precision>(i);
    }
  }
  return std::nullopt;
}

}  // namespace torchd
