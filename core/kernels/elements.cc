// Operators that treat each element by itself.
#include "ATen/ops/empty_like.h"

#include "core/kernels/cpu.h"
#include "core/kernels/layer.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {

at::Tensor Activate(const at::Tensor& input, Activation activation) {
  if (activation == Activation::kNone || !IsDenseFloat(input) ||
      !input.is_non_overlapping_and_dense())
    return Epilogue{activation}.Apply(input, {});
  at::Tensor output = at::empty_like(input);
  const float* const values = FloatsOf(input);
  const simd::Output all{.data = output.mutable_data_ptr<float>(), .activation = activation};
  InParallel(input.numel(), 1, kParallelGrain, [&](int64_t first, int64_t end) {
    Simd().finish({values + first}, 1, end - first, all.From(first, 0), 0);
  });
  return output;
}

}  // namespace torchd
