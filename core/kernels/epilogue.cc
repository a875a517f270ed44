#include "core/kernels/epilogue.h"

#include "ATen/ops/gelu.h"
#include "ATen/ops/hardsigmoid.h"
#include "ATen/ops/hardswish.h"
#include "ATen/ops/relu6.h"
#include "ATen/ops/silu.h"

#include "core/kernels/tensors.h"

namespace torchd {
namespace {

bool HasLayoutOf(const at::Tensor& residual, const at::Tensor& output) {
  if (!IsDenseFloat(residual) || residual.sizes() != output.sizes()) return false;
  for (int64_t i = 0; i < output.dim(); ++i) {
    if (output.size(i) > 1 && residual.stride(i) != output.stride(i)) return false;
  }
  return true;
}

}  // namespace

at::Tensor Epilogue::Apply(at::Tensor output, const at::Tensor& residual) const {
  if (residual.defined()) output = sum(output, residual);
  switch (activation) {
    case Activation::kNone:
      return output;
    case Activation::kRelu:
      return output.relu();
    case Activation::kRelu6:
      return at::relu6(output);
    case Activation::kHardsigmoid:
      return at::hardsigmoid(output);
    case Activation::kHardswish:
      return at::hardswish(output);
    case Activation::kSigmoid:
      return output.sigmoid();
    case Activation::kSilu:
      return at::silu(output);
    case Activation::kQuickGelu:
      return output.mul(kQuickGeluFactor).sigmoid_().mul_(output);
    case Activation::kGelu:
      return at::gelu(output);
    case Activation::kGeluTanh:
      return at::gelu(output, "tanh");
    case Activation::kTanh:
      return output.tanh();
  }
  return output;
}

at::Tensor WithEpilogue(const at::Tensor& output, const at::Tensor& bias, const Epilogue& epilogue,
                        const at::Tensor& residual,
                        absl::FunctionRef<void(const simd::Output&)> multiply) {
  simd::Output sums{.data = output.mutable_data_ptr<float>(), .bias = FloatsOf(bias)};
  const bool is_fused = !residual.defined() || HasLayoutOf(residual, output);
  if (is_fused) {
    sums.residual = FloatsOf(residual);
    sums.activation = epilogue.activation;
  }
  multiply(sums);
  return is_fused ? output : epilogue.Apply(output, residual);
}

}  // namespace torchd
