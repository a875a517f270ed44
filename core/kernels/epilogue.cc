#include "core/kernels/epilogue.h"

#include <stdexcept>

#include "ATen/ops/gelu.h"
#include "ATen/ops/silu.h"

#include "core/kernels/primitive.h"
#include "core/kernels/vectors.h"

namespace torchd {
namespace {

TORCHD_VECTORIZED void AddAndRelu(float* __restrict out, const float* __restrict residual,
                                  bool has_relu, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float sum = residual != nullptr ? out[i] + residual[i] : out[i];
    out[i] = has_relu ? Relu(sum) : sum;
  }
}

}  // namespace

bool HasLayoutOf(const at::Tensor& residual, const at::Tensor& output) {
  return IsDenseFloat(residual) && residual.sizes() == output.sizes() &&
         (output.is_contiguous() ? residual.is_contiguous()
                                 : residual.is_contiguous(at::MemoryFormat::ChannelsLast));
}

at::Tensor Epilogue::Apply(at::Tensor output, const at::Tensor& residual) const {
  if (residual.defined()) output = sum(output, residual);
  switch (activation) {
    case Activation::kRelu:
      return output.relu_();
    case Activation::kGelu:
      return at::gelu(output);
    case Activation::kGeluTanh:
      return at::gelu(output, "tanh");
    case Activation::kSilu:
      return at::silu_(output);
    case Activation::kQuickGelu:
      return output.mul(kQuickGeluFactor).sigmoid_().mul_(output);
    case Activation::kTanh:
      return output.tanh_();
    default:
      return output;
  }
}

Activation FusedActivation(const Epilogue& epilogue, const at::Tensor& residual) {
  if (residual.defined() || epilogue.activation == Activation::kRelu) return Activation::kNone;
  return epilogue.activation;
}

at::Tensor FinishEpilogue(at::Tensor output, const at::Tensor& residual, const Epilogue& epilogue,
                          Activation done) {
  if (!residual.defined() && done == epilogue.activation) return output;
  if (residual.defined() && !HasLayoutOf(residual, output)) return epilogue.Apply(output, residual);
  const bool has_relu = epilogue.activation == Activation::kRelu;
  auto* const out = output.mutable_data_ptr<float>();
  const float* const added = residual.defined() ? residual.const_data_ptr<float>() : nullptr;
  if (has_relu || added != nullptr) {
    at::parallel_for(0, output.numel(), kParallelGrain, [&](int64_t first, int64_t last) {
      AddAndRelu(out + first, added != nullptr ? added + first : nullptr, has_relu, last - first);
    });
  }
  return has_relu ? output : epilogue.Apply(output, {});
}

void RequireSupport(Precision precision) {
  if (!CpuHas(dnnl::cpu_isa::avx2)) throw std::runtime_error("this CPU lacks AVX2");
  if (precision == Precision::kBf16 && !CpuHas(dnnl::cpu_isa::avx512_core_bf16))
    throw std::runtime_error("this CPU has no bf16 instructions");
}

}  // namespace torchd
