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
// The rounding error now follows the typical input times the typical weight, and not the terms
// themselves. So inputs are scaled to the size of the weights, and the identity is used only where
// that is about the same: at least a quarter of the row's inputs, and more than seven eighths of
// each output's weights, must be over 1/32 of the typical size, so that some terms have both.
// Sparse, badly scaled and non-finite operands are multiplied directly.
#pragma once

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"

#include "core/kernels/simd/kernels.h"

namespace torchd {

// Whether the method is faster, on this CPU, for a layer of this shape that has one group.
bool GainsFromCrossing(int64_t outputs, int64_t taps, int64_t inputs);

// The size of a typical weight, or 0 if the weights are not fit for the method.
float TypicalSize(std::span<const float> weights);

// The rows of a product, sorted into those that are fit for the method and the rest.
class CrossedRows {
 public:
  // The floats of scratch memory that one row needs.
  static int64_t RowSize(int64_t words) { return words + simd::kMostLanes; }

  // Reads only the inputs of `product`. REQUIRES: `scratch` outlives this object.
  CrossedRows(const simd::Product& product, const int64_t* places, float typical, float* scratch);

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
