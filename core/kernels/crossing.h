// Multiplies in F32 with a quarter fewer multiplications. Internal to core/kernels.
//
// Winograd's identity gives two terms of a dot product for one multiplication:
//
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//
// The last two products depend on only the inputs or only the weights, so each is summed once. The
// two additions are free on a CPU whose adders are separate from its multipliers, as AMD's are.
// The first two of every four terms are multiplied like this, which keeps both kinds of unit busy.
//
// The rounding error follows the size of x0 x1 and w0 w1, so each row of inputs is first scaled to
// the size of a typical (median) weight. A row or a panel of weights is multiplied directly unless
// all of these hold, which keeps the error near the direct method's, usually about twice it:
//
// - No pair's product, x0 x1 or w0 w1, is much larger than the whole sum would be.
// - The row's large inputs do not all meet small weights, as raw tabular features would.
// - A quarter of the row's inputs, and over seven eighths of each output's weights, are above 1/32
//   of their usual size. So every output has some terms that are not small.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"

#include "core/kernels/simd/kernels.h"

namespace torchd {

// Whether the method is faster, on this CPU, for a layer of this shape that has one group.
bool GainsFromCrossing(int64_t outputs, int64_t taps, int64_t inputs);

// The size of a typical weight, or 0 if the weights are not fit for the method.
float TypicalSize(std::span<const float> weights);

// For each input, the size of its weights as a share of `typical`, and at most 1. It is estimated
// from a panel's first outputs.
std::vector<float> ReachOfInputs(simd::Rows<const float> panel, int64_t depth, float typical);

// The rows of a product, sorted into those that are fit for the method and the rest.
class CrossedRows {
 public:
  // The floats of scratch memory that one row needs.
  static int64_t RowSize(int64_t words) { return words + simd::kMostLanes; }

  // Reads only the inputs of `product`. REQUIRES: `scratch` outlives this object.
  CrossedRows(const simd::Product& product, const int64_t* places, float typical,
              const float* reach, float* scratch);

  // As Kernels::multiply. REQUIRES: `product` has the same inputs, and Kernels::cross_weights has
  // passed its weights and given `corrections`.
  void Multiply(simd::Product product, const float* corrections, const simd::Output& output) const;

 private:
  struct Rows {
    absl::InlinedVector<const float*, 160> inputs;  // for each tap, for each row
    absl::InlinedVector<int64_t, 160> places;
  };

  Rows fit_;  // each has one tap
  Rows rest_;
};

}  // namespace torchd
