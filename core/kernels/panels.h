// Weights for torchd's own matrix product. Internal to core/kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "core/kernels/rows.h"
#include "core/kernels/weights.h"

namespace torchd {

// A panel holds the weights of a few vectors' worth of outputs, input after input, so that the
// product reads them in order. Panels have no gaps, so F32 weights take no more room than before.
class Panels final : public Weights {
 public:
  // As PackWeights. REQUIRES: there is one group unless the arithmetic is kFloat.
  Panels(const at::Tensor& weight, int64_t groups, simd::Arithmetic arithmetic);

  void Multiply(const float* input, const simd::Windows& windows,
                const simd::Output& output) const override;

  // As Multiply, by Winograd's method. Returns false, with the output unfinished, if the direct
  // method would be faster, or an input is NaN or huge: NaN and rounding errors spread over a tile.
  // REQUIRES: F32, one group, and windows of 3 x 3 with no stride or dilation.
  bool MultiplyInTiles(const float* input, const simd::Windows& windows,
                       const simd::Output& output) const;

  simd::Arithmetic arithmetic() const { return arithmetic_; }

 private:
  struct Panel {
    int64_t first_output, outputs, first_input;
  };
  // A part of each row that stays in the caches: some whole taps, or some words of one tap.
  struct Slice {
    int64_t first_tap, taps, first_word, words;
    // See crossing.h. One for each output; NaN for the first output of an unfit panel.
    std::vector<float> corrections;
    std::vector<float> reach;  // by input; see ReachOfInputs
  };

  void PlanPanels(int64_t groups);
  void PlanSlices();
  void PlanCrossing();
  const float* WeightsOf(const Panel& panel, const Slice& slice = {}) const;
  // `scratch` is for crossing, and null if the band is multiplied directly.
  void MultiplyBand(const Band& band, int64_t first, int64_t end, bool backwards, float* scratch,
                    const simd::Output& output) const;

  const simd::Arithmetic arithmetic_;
  const int64_t outputs_;
  const int64_t taps_;
  const int64_t inputs_;     // of one group
  const int64_t tap_words_;  // of the weights, with any trailer
  const std::vector<float> padding_;
  std::vector<Panel> panels_;
  std::vector<Slice> slices_;
  float typical_weight_ = 0;  // 0 unless some panel is fit for crossing
};

}  // namespace torchd
