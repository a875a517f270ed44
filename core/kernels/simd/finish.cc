// The last steps of every layer: its scale, bias, residual and activation.
#include <array>

#include "core/kernels/simd/functions.h"
#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

template <Activation kActivation>
[[gnu::flatten]] void FinishWith(Rows<const float> sums, int64_t rows, int64_t columns,
                                 const Output& shared, const int64_t* places) {
  const Output output = shared;  // so that the compiler knows that no store changes it
  ForEachVector(columns, [&](int64_t column, auto lanes) {
    const Floats scale = output.scale != nullptr ? lanes.Load(output.scale + column) : Splat(1);
    const Floats bias = output.bias != nullptr ? lanes.Load(output.bias + column) : Splat(-0.F);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t place = places[row] + column;
      Floats value = (lanes.Load(sums[row] + column) * scale) + bias;
      if (output.residual != nullptr) value += lanes.Load(output.residual + place);
      lanes.Store(output.data + place, Activated<kActivation>(value));
    }
  });
}

constexpr auto kFinishers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{FinishWith<static_cast<Activation>(kIndex)>...};
}(std::make_index_sequence<static_cast<size_t>(kLastActivation) + 1>());

}  // namespace

void FinishAt(Rows<const float> sums, int64_t rows, int64_t columns, const Output& output,
              const int64_t* places) {
  kFinishers[static_cast<size_t>(output.activation)](sums, rows, columns, output, places);
}

void Finish(Rows<const float> sums, int64_t rows, int64_t columns, const Output& output,
            int64_t stride) {
  constexpr int64_t kRowsAtOnce = 8;
  std::array<int64_t, kRowsAtOnce> places;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    for (int64_t i = 0; i < kRowsAtOnce; ++i) places[i] = (first + i) * stride;
    FinishAt({sums[first], sums.stride}, Lesser(kRowsAtOnce, rows - first), columns, output,
             places.data());
  }
}

}  // namespace torchd::simd::TORCHD_ISA
