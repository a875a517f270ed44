#include "core/kernels/crossing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/kernels/cpu.h"

namespace torchd {

bool GainsFromCrossing(int64_t outputs, int64_t taps, int64_t inputs) {
  return HasSpareAdders() && outputs >= 192 && taps * inputs >= 96 &&
         inputs % simd::kMostLanes == 0;
}

float TypicalSize(std::span<const float> weights) {
  std::array<float, 509> sizes{};  // a prime, so that the sample is from all columns
  for (size_t i = 0; i < sizes.size(); ++i) {
    const float weight = weights[i * weights.size() / sizes.size()];
    sizes[i] = std::isfinite(weight) ? std::abs(weight) : 0;
  }
  const auto median = sizes.begin() + (sizes.size() / 2);
  std::ranges::nth_element(sizes, median);
  if (*median < 1e-10F || *median > 1e10F) return 0;
  // With round weights, such as integers, the direct sums may be exact, and a model may rely on it.
  const float step = std::min(std::ldexp(1.F, std::ilogb(*median) - 11), 1.F);
  const auto is_round = [&](float size) { return std::fmod(size, step) == 0; };
  return std::ranges::all_of(sizes, is_round) ? 0 : *median;
}

std::vector<float> ReachOfInputs(simd::Rows<const float> panel, int64_t depth, float typical) {
  std::vector<float> reach(depth);
  for (int64_t k = 0; k < depth; ++k) {
    float sum = 0;
    for (int64_t i = 0; i < simd::kMostLanes; ++i) sum += std::abs(panel[k][i]);
    reach[k] = std::min(sum / (simd::kMostLanes * typical), 1.F);
  }
  return reach;
}

CrossedRows::CrossedRows(const simd::Product& product, const int64_t* places, float typical,
                         const float* reach, float* scratch) {
  const simd::Kernels& kernels = Simd();
  absl::InlinedVector<int64_t, 160> unfit;
  for (int64_t row = 0; row < product.rows; ++row) {
    if (kernels.cross_inputs(product.inputs + row, product.rows, product.taps, product.offset,
                             product.depth, typical, reach, scratch)) {
      fit_.inputs.push_back(scratch);
      fit_.places.push_back(places[row]);
      scratch += RowSize(product.taps * product.depth);
    } else {
      unfit.push_back(row);
      rest_.places.push_back(places[row]);
    }
  }
  for (int64_t tap = 0; tap < product.taps; ++tap) {
    for (const int64_t row : unfit)
      rest_.inputs.push_back(product.inputs[(tap * product.rows) + row]);
  }
}

void CrossedRows::Multiply(simd::Product product, const float* corrections,
                           const simd::Output& output) const {
  const auto multiply = [&](simd::Product part, const Rows& rows) {
    part.inputs = rows.inputs.data();
    part.rows = std::ssize(rows.places);
    if (2 * part.rows < product.rows) part.ahead_words = 0;  // the other part fetches
    if (part.rows > 0) Simd().multiply(part, output, rows.places.data());
  };
  simd::Product crossed = product;
  crossed.arithmetic = simd::Arithmetic::kCrossed;
  crossed.offset = 0;
  crossed.depth *= std::exchange(crossed.taps, 1);
  crossed.corrections = corrections;
  multiply(crossed, fit_);
  multiply(product, rest_);
}

}  // namespace torchd
