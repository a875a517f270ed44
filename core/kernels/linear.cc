#include "ATen/ops/linear.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <utility>

#include "ATen/ops/zeros.h"

#include "core/kernels/epilogue.h"
#include "core/kernels/layer.h"
#include "core/kernels/loan.h"
#include "core/kernels/low_rank.h"
#include "core/kernels/panels.h"
#include "core/kernels/primitive.h"
#include "core/kernels/vectors.h"

namespace torchd {
namespace {

// oneDNN compiles a kernel for each row count. To need fewer kernels, a multiplication is split
// into a multiple of this many rows and a remainder.
constexpr int64_t kRowBlock = 128;

// Up to this many multiplications are faster than the overhead of calling oneDNN.
constexpr int64_t kFewProducts = 8192;

// `weights` has a row for each input.
TORCHD_VECTORIZED void MultiplyRow(const float* __restrict in, int64_t inputs,
                                   const float* __restrict weights, const float* __restrict bias,
                                   float* __restrict out, int64_t outputs) {
  std::copy_n(bias, outputs, out);
  for (int64_t k = 0; k < inputs; ++k) {
    for (int64_t i = 0; i < outputs; ++i) out[i] += in[k] * weights[(k * outputs) + i];
  }
}

// Returns the row's scale. If an element is NaN or infinite, so are the scale and the row's output.
TORCHD_VECTORIZED float QuantizeRow(const float* __restrict row, int8_t* __restrict out,
                                    int64_t count, float limit) {
  int32_t largest = 0;  // compared as bits, so that NaN is the largest
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, std::bit_cast<int32_t>(row[i]) & INT32_MAX);
  const float scale = std::bit_cast<float>(largest) / limit;
  if (!std::isnormal(scale)) {
    std::fill_n(out, count, 0);
    return scale;
  }
  const float inverse = 1 / scale;
  for (int64_t i = 0; i < count; ++i)
    out[i] = static_cast<int8_t>((row[i] * inverse) + std::copysign(0.5F, row[i]));
  return scale;
}

TORCHD_VECTORIZED void ScaleRow(float* __restrict row, float scale, const float* __restrict scales,
                                const float* __restrict bias, int64_t count) {
  for (int64_t i = 0; i < count; ++i) row[i] = (row[i] * scale * scales[i]) + bias[i];
}

struct Quantized {
  at::Tensor values;
  at::Tensor scales;
};

// Each row has a scale of its own, so a request's answer does not depend on the rest of its batch.
Quantized QuantizeRows(const at::Tensor& contiguous, float limit = 127) {
  const int64_t width = contiguous.size(-1);
  Quantized result{NewTensor(contiguous.sizes(), at::kChar),
                   NewTensor({contiguous.numel() / width})};
  const auto* const in = contiguous.const_data_ptr<float>();
  auto* const out = result.values.mutable_data_ptr<int8_t>();
  auto* const scales = result.scales.mutable_data_ptr<float>();
  at::parallel_for(
      0, result.scales.numel(), kParallelGrain / width, [&](int64_t first, int64_t last) {
        for (int64_t row = first; row < last; ++row)
          scales[row] = QuantizeRow(in + (row * width), out + (row * width), width, limit);
      });
  return result;
}

class PackedLinear final : public PackedLayer {
 public:
  PackedLinear(const LinearLayer& layer, Epilogue epilogue, Precision precision)
      : outputs_(layer.weight.size(0)),
        inputs_(layer.weight.size(1)),
        precision_(precision),
        epilogue_(epilogue),
        bias_(layer.bias.defined() ? layer.bias.clone(at::MemoryFormat::Contiguous)
                                   : at::zeros({outputs_})) {
    at::Tensor weight =
        layer.weight.is_non_overlapping_and_dense() ? layer.weight : layer.weight.contiguous();
    const bool is_small = precision == Precision::kFp32 && weight.numel() <= kFewProducts;
    if (precision == Precision::kFp32 && !is_small && Panels::Suit(weight)) {
      panels_.emplace(weight, bias_);
      return;
    }
    if (precision == Precision::kBf16) weight = weight.to(at::kBFloat16);
    if (precision == Precision::kInt8) {
      // Without VNNI, pairs of products are summed in 16 bits, which 8-bit weights would overflow.
      const bool has_vnni =
          CpuHas(dnnl::cpu_isa::avx512_core_vnni) || CpuHas(dnnl::cpu_isa::avx2_vnni);
      Quantized quantized = QuantizeRows(weight.contiguous(), has_vnni ? 127 : 63);
      weight = std::move(quantized.values);
      scales_ = std::move(quantized.scales);
    }
    const dnnl::memory::desc any({inputs_, outputs_}, DataTypeOf(weight.scalar_type()),
                                 dnnl::memory::format_tag::any);
    dnnl::memory::desc layout = Describe(kRowBlock, any, Activation::kNone).weights_desc();
    // Blocks are padded, which can make a narrow layer many times as large.
    if (is_small || (precision == Precision::kFp32 && layout.get_size() > weight.nbytes() / 8 * 9))
      layout = {any.get_dims(), any.get_data_type(), dnnl::memory::format_tag::ab};
    weights_.Set(weight.t(), layout);
    if (is_small) small_weights_ = weights_.Current()->bytes;
  }

  at::Tensor Run(const at::Tensor& input, const at::Tensor& residual) const override {
    CoreLoan::ReturnIfRecalled();
    if (!IsDenseFloat(input) || input.dim() == 0 || input.size(-1) != inputs_ || input.numel() == 0)
      return RunFallback(input, residual);
    c10::DimVector sizes(input.sizes());
    sizes.back() = outputs_;
    const at::Tensor output = NewTensor(sizes);
    const bool is_adapted = Adaptation::Changes(*this);
    if (panels_ && !is_adapted)
      return panels_->Run(input.contiguous(), output, residual, epilogue_);
    Activation fused = Activation::kNone;
    if (panels_) {
      panels_->Run(input.contiguous(), output, {}, {});
    } else if (small_weights_ != nullptr && input.numel() * outputs_ <= kFewProducts) {
      MultiplySmall(input.contiguous(), output);
    } else if (precision_ == Precision::kInt8) {
      MultiplyQuantized(input.contiguous(), output);
    } else {
      if (!is_adapted) fused = FusedActivation(epilogue_, residual);
      Multiply((precision_ == Precision::kBf16 ? input.to(at::kBFloat16) : input).contiguous(),
               output, fused);
    }
    if (is_adapted) Adaptation::AddTerms(*this, input.contiguous(), output);
    return FinishEpilogue(output, residual, epilogue_, fused);
  }

  void AddTo(Footprint& footprint) const override {
    panels_ ? panels_->AddTo(footprint) : weights_.AddTo(footprint);
    footprint.Add(bias_.storage());
    if (scales_.defined()) footprint.Add(scales_.storage());
  }

 private:
  dnnl::primitive_desc Describe(int64_t rows, const dnnl::memory::desc& weights,
                                Activation fused) const {
    constexpr auto kRowMajor = dnnl::memory::format_tag::ab;
    constexpr auto kFloat = dnnl::memory::data_type::f32;
    const dnnl::memory::desc bias({1, outputs_}, kFloat, kRowMajor);
    return dnnl::matmul::primitive_desc(
        CpuEngine(), {{rows, inputs_}, weights.get_data_type(), kRowMajor}, weights,
        precision_ == Precision::kInt8 ? dnnl::memory::desc() : bias,
        {{rows, outputs_}, kFloat, kRowMajor}, AttributesWith(fused));
  }

  void Multiply(const at::Tensor& input, const at::Tensor& output, Activation fused) const {
    const auto* in = static_cast<const char*>(input.const_data_ptr());
    auto* out = output.mutable_data_ptr<float>();
    const int64_t total = input.numel() / inputs_;
    for (const int64_t rows : {total - (total % kRowBlock), total % kRowBlock}) {
      if (rows == 0) continue;
      Primitive::Find(
          {rows, inputs_, outputs_, static_cast<int>(precision_), static_cast<int>(fused)},
          weights_, [&](const auto& weights) { return Describe(rows, weights, fused); })
          ->Run(in, weights_, precision_ == Precision::kInt8 ? nullptr : bias_.const_data_ptr(),
                out);
      in += rows * inputs_ * input.element_size();
      out += rows * outputs_;
    }
  }

  void MultiplySmall(const at::Tensor& input, const at::Tensor& output) const {
    const auto* const in = input.const_data_ptr<float>();
    auto* const out = output.mutable_data_ptr<float>();
    for (int64_t row = 0; row < input.numel() / inputs_; ++row) {
      MultiplyRow(in + (row * inputs_), inputs_, static_cast<const float*>(small_weights_->data()),
                  bias_.const_data_ptr<float>(), out + (row * outputs_), outputs_);
    }
  }

  // Applies the scales itself, because oneDNN has only slow reference code for a scale on each row.
  void MultiplyQuantized(const at::Tensor& input, const at::Tensor& output) const {
    const Quantized quantized = QuantizeRows(input);
    Multiply(quantized.values, output, Activation::kNone);
    auto* const out = output.mutable_data_ptr<float>();
    const auto* const by_row = quantized.scales.const_data_ptr<float>();
    at::parallel_for(
        0, quantized.scales.numel(), kParallelGrain / outputs_, [&](int64_t first, int64_t last) {
          for (int64_t row = first; row < last; ++row) {
            ScaleRow(out + (row * outputs_), by_row[row], scales_.const_data_ptr<float>(),
                     bias_.const_data_ptr<float>(), outputs_);
          }
        });
  }

  // Lets LibTorch handle an empty input, or throw for an invalid one. Neither needs the weights.
  at::Tensor RunFallback(const at::Tensor& input, const at::Tensor& residual) const {
    if (input.layout() != at::kStrided) return Run(input.to_dense(), residual);
    const at::Tensor output = at::linear(input, at::zeros({}).expand({outputs_, inputs_}), bias_);
    if (output.numel() == 0) return epilogue_.Apply(output, residual);
    throw std::runtime_error("a packed linear layer cannot take this tensor; set optimize: false");
  }

  const int64_t outputs_;
  const int64_t inputs_;
  const Precision precision_;
  const Epilogue epilogue_;
  const at::Tensor bias_;
  at::Tensor scales_;  // the int8 weights' scale, for each output
  std::optional<Panels> panels_;
  PackedWeights weights_;       // unless `panels_` has them
  SharedBuffer small_weights_;  // `weights_` with a row for each input; only for a small layer
};

}  // namespace

bool CanPack(const LinearLayer& layer) {
  const auto& [weight, bias] = layer;
  return IsDenseFloat(weight) && weight.dim() == 2 && weight.numel() > 0 &&
         (!bias.defined() || (IsDenseFloat(bias) && bias.sizes() == weight.sizes().slice(0, 1)));
}

std::unique_ptr<const PackedLayer> Pack(const LinearLayer& layer, Epilogue epilogue,
                                        Precision precision) {
  RequireSupport(precision);
  return std::make_unique<PackedLinear>(layer, epilogue, precision);
}

}  // namespace torchd
