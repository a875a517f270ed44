#include <algorithm>
#include <optional>
#include <stdexcept>

#include "ATen/TensorOperators.h"
#include "ATen/ops/conv2d.h"
#include "ATen/ops/zeros.h"

#include "core/kernels/epilogue.h"
#include "core/kernels/layer.h"
#include "core/kernels/loan.h"
#include "core/kernels/panels.h"
#include "core/kernels/primitive.h"
#include "core/kernels/vectors.h"
#include "core/kernels/winograd.h"

namespace torchd {
namespace {

// Until the first run, the weights are laid out for outputs of this height and width.
constexpr int64_t kUsualSide = 28;

// Folds the batch norm into the weight and bias. The result always has a bias.
ConvolutionLayer Folded(ConvolutionLayer layer) {
  const auto [scale, shift, mean, variance, epsilon] = std::exchange(layer.norm, {});
  layer.bias = layer.bias.defined() ? layer.bias.clone(at::MemoryFormat::Contiguous)
                                    : at::zeros({layer.weight.size(0)});
  if (!mean.defined()) return layer;
  at::Tensor factor = (variance + epsilon).rsqrt();
  if (scale.defined()) factor *= scale;
  layer.weight = layer.weight * factor.view({-1, 1, 1, 1});
  layer.bias = (layer.bias - mean) * factor;
  if (shift.defined()) layer.bias += shift;
  return layer;
}

class PackedConvolution final : public PackedLayer {
 public:
  PackedConvolution(const ConvolutionLayer& layer, Epilogue epilogue, Precision precision)
      : layer_(Folded(layer)),
        has_norm_(layer.norm.mean.defined()),
        dtype_(precision == Precision::kBf16 ? at::kBFloat16 : at::kFloat),
        epilogue_(epilogue) {
    at::Tensor weight = layer_.weight.to(dtype_).contiguous();
    layer_.weight = at::zeros({}).expand(layer_.weight.sizes());
    if (IsPointwise() && dtype_ == at::kFloat && Panels::Suit(weight)) {
      panels_.emplace(weight.flatten(1), layer_.bias);
      return;
    }
    if (Winograd::Suits(layer_) && dtype_ == at::kFloat) winograd_.emplace(weight, layer_.bias);
    if (layer_.groups > 1) weight = weight.unflatten(0, {layer_.groups, -1});
    const dnnl::memory::desc any(weight.sizes().vec(), DataTypeOf(dtype_),
                                 dnnl::memory::format_tag::any);
    const auto side = [&](int axis) { return (kUsualSide * layer_.stride[axis]) + Reach(axis); };
    weights_.Set(weight,
                 Describe({1, inputs(), side(0), side(1)}, any, Activation::kNone).weights_desc());
  }

  at::Tensor Run(const at::Tensor& input, const at::Tensor& residual) const override {
    CoreLoan::ReturnIfRecalled();
    if (!IsDenseFloat(input) || input.dim() != 4 || input.size(1) != inputs() ||
        input.numel() == 0 || std::ranges::min(OutputSizes(input.sizes())) < 1)
      return RunFallback(input, residual);
    constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
    const at::Tensor output = NewTensor(OutputSizes(input.sizes()), at::kFloat, kChannelsLast);
    if (panels_) {
      const at::Tensor pixels =
          input.slice(2, 0, {}, layer_.stride[0]).slice(3, 0, {}, layer_.stride[1]);
      return panels_->Run(pixels.contiguous(kChannelsLast), output, residual, epilogue_);
    }
    const at::Tensor in = input.to(dtype_).contiguous(kChannelsLast);
    if (winograd_ && Winograd::AcceptsInput(in)) {
      winograd_->Run(in, output);
      return FinishEpilogue(output, residual, epilogue_, Activation::kNone);
    }
    const Activation fused = FusedActivation(epilogue_, residual);
    Primitive::Key key = {layer_.groups, static_cast<int>(dtype_), static_cast<int>(fused)};
    for (const at::IntArrayRef part : std::initializer_list<at::IntArrayRef>{
             in.sizes(), layer_.weight.sizes(), layer_.stride, layer_.padding, layer_.dilation})
      key.insert(key.end(), part.begin(), part.end());
    Primitive::Find(std::move(key), weights_, [&](const auto& weights) {
      return Describe(in.sizes(), weights, fused);
    })->Run(in.const_data_ptr(), weights_, layer_.bias.const_data_ptr(), output.mutable_data_ptr());
    return FinishEpilogue(output, residual, epilogue_, fused);
  }

  void AddTo(Footprint& footprint) const override {
    if (winograd_) winograd_->AddTo(footprint);
    panels_ ? panels_->AddTo(footprint) : weights_.AddTo(footprint);
    footprint.Add(layer_.bias.storage());
  }

 private:
  int64_t inputs() const { return layer_.weight.size(1) * layer_.groups; }

  // Whether it is a linear layer applied to each pixel that its stride picks.
  bool IsPointwise() const {
    return Reach(0) == 1 && Reach(1) == 1 && layer_.groups == 1 &&
           std::ranges::max(layer_.padding) == 0;
  }

  // The size of the receptive field along an axis.
  int64_t Reach(int axis) const {
    return (layer_.dilation[axis] * (layer_.weight.size(2 + axis) - 1)) + 1;
  }

  dnnl::memory::dims OutputSizes(at::IntArrayRef input) const {
    const auto side = [&](int axis) {
      const int64_t room = input[2 + axis] + (2 * layer_.padding[axis]) - Reach(axis);
      return room < 0 ? 0 : (room / layer_.stride[axis]) + 1;
    };
    return {input[0], layer_.weight.size(0), side(0), side(1)};
  }

  dnnl::primitive_desc Describe(at::IntArrayRef input, const dnnl::memory::desc& weights,
                                Activation fused) const {
    constexpr auto kChannelsLast = dnnl::memory::format_tag::nhwc;
    const dnnl::memory::dims padding = {layer_.padding[0], layer_.padding[1]};
    return dnnl::convolution_forward::primitive_desc(
        CpuEngine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
        {input.vec(), DataTypeOf(dtype_), kChannelsLast}, weights, LayoutOf(layer_.bias),
        {OutputSizes(input), dnnl::memory::data_type::f32, kChannelsLast},
        {layer_.stride[0], layer_.stride[1]}, {layer_.dilation[0] - 1, layer_.dilation[1] - 1},
        padding, padding, AttributesWith(fused));
  }

  // Handles an unbatched image. Lets LibTorch handle an empty input, or throw for an invalid one.
  at::Tensor RunFallback(const at::Tensor& input, const at::Tensor& residual) const {
    if (input.is_mkldnn()) return Run(input.to_dense(), residual);
    const bool is_one_image = input.dim() == 3 && !has_norm_;
    if (is_one_image && !residual.defined()) return Run(input.unsqueeze(0), {}).squeeze(0);
    if (is_one_image && residual.dim() <= 3)
      return Run(input.unsqueeze(0), residual.unsqueeze(0)).squeeze(0);
    if (is_one_image) return Run(input.unsqueeze(0), residual);
    const at::Tensor output = at::conv2d(input, layer_.weight, layer_.bias, layer_.stride,
                                         layer_.padding, layer_.dilation, layer_.groups);
    if (output.numel() == 0) return epilogue_.Apply(output, residual);
    throw std::invalid_argument(c10::str("a convolution with batch norm got the shape ",
                                         input.sizes(), "; expected 4 dimensions"));
  }

  ConvolutionLayer layer_;  // `layer_.weight` keeps only its shape
  const bool has_norm_;
  const at::ScalarType dtype_;
  const Epilogue epilogue_;
  std::optional<Panels> panels_;
  PackedWeights weights_;  // unless `panels_` has them
  std::optional<Winograd> winograd_;
};

}  // namespace

bool CanPack(const ConvolutionLayer& layer) {
  const at::Tensor& weight = layer.weight;
  if (!IsDenseFloat(weight) || weight.dim() != 4 || weight.numel() == 0) return false;
  const auto is_per_channel = [&](const at::Tensor& tensor) {
    return !tensor.defined() ||
           (IsDenseFloat(tensor) && tensor.sizes() == weight.sizes().slice(0, 1));
  };
  const auto& [scale, shift, mean, variance, epsilon] = layer.norm;
  return layer.groups > 0 && weight.size(0) % layer.groups == 0 &&
         std::ranges::min(layer.stride) > 0 && std::ranges::min(layer.dilation) > 0 &&
         std::ranges::min(layer.padding) >= 0 && mean.defined() == variance.defined() &&
         std::ranges::all_of(std::array{layer.bias, scale, shift, mean, variance}, is_per_channel);
}

std::unique_ptr<const PackedLayer> Pack(const ConvolutionLayer& layer, Epilogue epilogue,
                                        Precision precision) {
  RequireSupport(precision);
  return std::make_unique<PackedConvolution>(layer, epilogue, precision);
}

}  // namespace torchd
