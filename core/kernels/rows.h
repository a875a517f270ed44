// The rows of a product: one for each output pixel. Internal to core/kernels.
#pragma once

#include <cstdint>

#include "ATen/core/Tensor.h"
#include "absl/container/inlined_vector.h"

#include "core/kernels/simd/kernels.h"

namespace torchd {

inline int64_t RowCount(const simd::Windows& windows) {
  return windows.images.outputs * windows.down.outputs * windows.across.outputs;
}

// Where some consecutive rows read and write.
struct Band {
  // A tap that lies outside the image reads `padding`.
  void Locate(const float* input, const simd::Windows& windows, const float* padding, int64_t first,
              int64_t rows);

  absl::InlinedVector<const float*, 256> inputs;  // for each tap, for each row
  absl::InlinedVector<int64_t, 256> places;       // in the output
};

// The 32-bit words that hold `channels` values, without the trailer of int8.
int64_t WordsFor(int64_t channels, simd::Arithmetic arithmetic);

// Rounds every pixel to a precision below F32, and points `windows` at the result, in which an int8
// pixel is followed by its scale. Each pixel has a scale of its own, so a request's answer does not
// depend on the rest of its batch. `limit` is the largest integer.
at::Tensor Narrowed(const float* input, simd::Windows& windows, int64_t channels,
                    simd::Arithmetic arithmetic, float limit = 127);

}  // namespace torchd
