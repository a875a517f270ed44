#include "ATen/ops/convolution.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "ATen/TensorOperators.h"
#include "ATen/ops/constant_pad_nd.h"
#include "ATen/ops/zeros.h"

#include "core/kernels/epilogue.h"
#include "core/kernels/layer.h"
#include "core/kernels/layer_log.h"
#include "core/kernels/loan.h"
#include "core/kernels/panels.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

// With fewer channels, as in an RGB image, a whole row of the window is read as one tap.
constexpr int64_t kFewChannels = 16;

// Outputs by inputs by height by width, whatever the kind of convolution. A depth is joined to the
// height.
at::Tensor UsualWeight(const ConvolutionLayer& layer) {
  if (layer.weight.dim() == 5) return layer.weight.flatten(2, 3);
  const at::Tensor weight = layer.weight.dim() == 3 ? layer.weight.unsqueeze(2) : layer.weight;
  return layer.is_transposed ? weight.transpose(0, 1) : weight;
}

class PackedConvolution final : public PackedLayer {
 public:
  PackedConvolution(const ConvolutionLayer& layer, Epilogue epilogue, Precision precision)
      : PackedLayer(precision),
        layer_(layer),
        has_norm_(layer.norm.mean.defined()),
        epilogue_(epilogue) {
    at::Tensor weight = UsualWeight(layer);
    outputs_ = weight.size(0);
    inputs_ = weight.size(1) * layer.groups;
    depth_ = layer.weight.dim() == 5 ? layer.weight.size(2) : 1;
    size_ = {weight.size(2) / depth_, weight.size(3)};
    layer_.weight = at::zeros({}).expand(layer.weight.sizes());
    layer_.bias = layer.bias.defined() ? layer.bias.clone(at::MemoryFormat::Contiguous)
                                       : at::zeros({outputs_});
    weight = PaddedChannelsLast(weight, 0, size_[1]).permute({0, 2, 3, 1});
    if (has_norm_) FoldNormInto(weight);

    const bool is_plain = layer.groups == 1 && !layer.is_transposed;
    joins_taps_ = is_plain && inputs_ < kFewChannels && size_[1] > 1 && layer.dilation[1] == 1;
    if (joins_taps_) weight = weight.flatten(2).unsqueeze(2);
    repeats_ = layer.groups > 1 && layer.groups == inputs_ ? outputs_ / inputs_ : 1;
    const ConvolutionLayer::Pair steps = PhasesPerAxis();
    for (int64_t phase = 0; phase < steps[0] * steps[1]; ++phase) {
      const at::Tensor taps =
          weight.slice(1, phase / steps[1], {}, steps[0]).slice(2, phase % steps[1], {}, steps[1]);
      phases_.push_back(PackWeights(taps.flatten(1, 2), layer.groups * repeats_,
                                    joins_taps_ ? Precision::kFp32 : precision));
    }

    constexpr ConvolutionLayer::Pair kOnes = {1, 1};
    const auto* const panels = dynamic_cast<const Panels*>(phases_[0].get());
    if (layer.may_lose_zeros && layer.weight.dim() == 4 && is_plain && !joins_taps_ &&
        size_ == ConvolutionLayer::Pair{3, 3} && layer.stride == kOnes && layer.dilation == kOnes &&
        panels != nullptr && panels->arithmetic() == simd::Arithmetic::kFloat)
      for_winograd_ = panels;
  }

  at::Tensor Run(const at::Tensor& input, const at::Tensor& residual) const override {
    CoreLoan::ReturnIfRecalled();
    const int64_t rank = layer_.weight.dim();
    if (!IsDenseFloat(input) || input.dim() != rank || input.size(1) != inputs_ ||
        input.numel() == 0)
      return RunFallback(input, residual);
    const at::Tensor images = rank == 3 ? input.unsqueeze(2) : input;
    const int64_t height = OutputSide(0, images.size(-2));
    const int64_t width = OutputSide(1, images.size(-1));
    if (height < 1 || width < 1) return RunFallback(input, residual);
    LayerLog::Note(*this, input.size(0) * height * width * layer_.weight.numel());
    if (rank == 5) return RunOnVolumes(input, height, width, residual);
    const at::Tensor output = NewTensor({input.size(0), outputs_, height, width}, at::kFloat,
                                        at::MemoryFormat::ChannelsLast);
    return WithEpilogue(
        rank == 3 ? output.squeeze(2) : output, layer_.bias, epilogue_, residual,
        [&](const simd::Output& sums) { Convolve(Arranged(images), output, sums); });
  }

  void AddTo(Footprint& footprint) const override {
    for (const auto& phase : phases_) phase->AddTo(footprint);
    footprint.Add(layer_.bias.storage());
  }

 private:
  // A volume's slices are treated as a batch of images, along which the window slides too.
  at::Tensor RunOnVolumes(const at::Tensor& input, int64_t height, int64_t width,
                          const at::Tensor& residual) const {
    const auto [stride, padding, dilation] = layer_.depth;
    const int64_t room = input.size(2) + (2 * padding) - (dilation * (depth_ - 1)) - 1;
    if (room < 0) return RunFallback(input, residual);
    const at::Tensor output =
        NewTensor({input.size(0), outputs_, (room / stride) + 1, height, width}, at::kFloat,
                  at::MemoryFormat::ChannelsLast3d);
    return WithEpilogue(output, layer_.bias, epilogue_, residual, [&](const simd::Output& sums) {
      for (int64_t i = 0; i < input.size(0); ++i) {
        Convolve(Arranged(input[i].transpose(0, 1)), output[i].transpose(0, 1),
                 sums.From(i * output.stride(0), 0));
      }
    });
  }

  void FoldNormInto(const at::Tensor& weight) {
    const auto [scale, shift, mean, variance, epsilon] = std::exchange(layer_.norm, {});
    at::Tensor factor = (variance + epsilon).rsqrt();
    if (scale.defined()) factor *= scale;
    weight.mul_(factor.view({-1, 1, 1, 1}));
    layer_.bias = (layer_.bias - mean) * factor;
    if (shift.defined()) layer_.bias += shift;
  }

  // A transposed convolution is an ordinary one for each phase of its stride: the outputs of one
  // phase all use the same taps.
  ConvolutionLayer::Pair PhasesPerAxis() const {
    return layer_.is_transposed ? layer_.stride : ConvolutionLayer::Pair{1, 1};
  }

  int64_t OutputSide(int axis, int64_t side) const {
    const int64_t reach = (layer_.dilation[axis] * (size_[axis] - 1)) + 1;
    const int64_t margins = 2 * layer_.padding[axis];
    if (layer_.is_transposed)
      return ((side - 1) * layer_.stride[axis]) + reach - margins + layer_.extra[axis];
    const int64_t room = side + margins + layer_.extra[axis] - reach;
    return room < 0 ? 0 : (room / layer_.stride[axis]) + 1;
  }

  at::Tensor Arranged(const at::Tensor& given) const {
    const at::Tensor images = repeats_ > 1 ? given.repeat_interleave(repeats_, 1) : given;
    const int64_t margin = joins_taps_ ? layer_.padding[1] : 0;
    const int64_t width = images.size(3) + (joins_taps_ ? (2 * margin) + layer_.extra[1] : 0);
    const bool is_ready =
        (images.size(1) == 1 || images.stride(1) == 1) &&
        (!joins_taps_ || (width == images.size(3) && images.stride(3) == inputs_));
    return is_ready ? images : PaddedChannelsLast(images, margin, width);
  }

  // Completes `window` for one phase, and returns the place of that phase's first output.
  int64_t Slide(simd::Axis& window, int axis, int64_t phase) const {
    const int64_t stride = layer_.stride[axis];
    if (layer_.is_transposed) {
      const int64_t first = (((phase - layer_.padding[axis]) % stride) + stride) % stride;
      window.size = at::divup(size_[axis] - phase, stride);
      window.dilation = -1;
      window.padding = (phase - first - layer_.padding[axis]) / stride;
      window.outputs = at::divup(window.outputs - first, stride);
      return first * std::exchange(window.output_step, window.output_step * stride);
    }
    if (!joins_taps_ || axis == 0) {
      window.size = size_[axis];
      window.dilation = layer_.dilation[axis];
      window.padding = layer_.padding[axis];
    }
    window.stride = stride;
    if (window.size == 1 && window.padding == 0) {  // so that the skipped inputs are not rounded
      window.inputs = at::divup(window.inputs, stride);
      window.input_step *= std::exchange(window.stride, 1);
    }
    return 0;
  }

  void Convolve(const at::Tensor& images, const at::Tensor& output,
                const simd::Output& sums) const {
    const int64_t across = PhasesPerAxis()[1];
    for (int64_t phase = 0; phase < std::ssize(phases_); ++phase) {
      simd::Windows windows = WindowsBetween(images, output);
      windows.images.size = depth_;
      windows.images.stride = layer_.depth.stride;
      windows.images.padding = layer_.depth.padding;
      windows.images.dilation = layer_.depth.dilation;
      const int64_t start =
          Slide(windows.down, 0, phase / across) + Slide(windows.across, 1, phase % across);
      if (RowCount(windows) == 0) continue;
      if (for_winograd_ == nullptr ||
          !for_winograd_->MultiplyInTiles(FloatsOf(images), windows, sums))
        phases_[phase]->Multiply(FloatsOf(images), windows, sums.From(start, 0));
    }
  }

  // Handles an unbatched image. Lets LibTorch handle an empty input, or throw for an invalid one.
  at::Tensor RunFallback(const at::Tensor& input, const at::Tensor& residual) const {
    if (input.is_mkldnn()) return Run(input.to_dense(), residual);
    const int64_t rank = layer_.weight.dim();
    if (input.dim() == rank - 1) {
      if (has_norm_) {
        throw std::invalid_argument(c10::str("a convolution with batch norm got the shape ",
                                             input.sizes(), "; expected ", rank, " dimensions"));
      }
      if (residual.defined() && residual.dim() >= rank) return Run(input.unsqueeze(0), residual);
      return Run(input.unsqueeze(0), residual.defined() ? residual.unsqueeze(0) : residual)
          .squeeze(0);
    }
    const auto used = [&](int64_t first, ConvolutionLayer::Pair pair) {
      return at::IntArrayRef({first, pair[0], pair[1]}).slice(5 - rank).vec();
    };
    const auto [stride, padding, dilation] = layer_.depth;
    const at::Tensor output =
        at::convolution(layer_.is_transposed || input.dim() != rank
                            ? input
                            : at::constant_pad_nd(input, {0, layer_.extra[1], 0, layer_.extra[0]}),
                        layer_.weight, layer_.bias, used(stride, layer_.stride),
                        used(padding, layer_.padding), used(dilation, layer_.dilation),
                        layer_.is_transposed, used(0, layer_.extra), layer_.groups);
    if (output.numel() == 0) return epilogue_.Apply(output, residual);
    throw std::runtime_error("a packed convolution cannot take this tensor; set optimize: false");
  }

  ConvolutionLayer layer_;  // `layer_.weight` keeps only its shape
  const bool has_norm_;
  const Epilogue epilogue_;
  int64_t outputs_;
  int64_t inputs_;
  int64_t depth_;  // of the window
  ConvolutionLayer::Pair size_;
  bool joins_taps_;
  int64_t repeats_;  // of each input channel, where it is a group with several outputs
  std::vector<std::unique_ptr<const Weights>> phases_;
  const Panels* for_winograd_ = nullptr;
};

}  // namespace

bool CanPack(const ConvolutionLayer& layer) {
  if (!IsDenseFloat(layer.weight) || layer.weight.dim() < 3 || layer.weight.dim() > 5 ||
      layer.weight.numel() == 0)
    return false;
  const bool has_depth = layer.weight.dim() == 5;
  if (has_depth && (layer.is_transposed || layer.groups != 1 || layer.depth.stride < 1 ||
                    layer.depth.padding < 0 || layer.depth.dilation < 1))
    return false;
  const at::Tensor weight = has_depth ? layer.weight : UsualWeight(layer);  // flattening may copy
  const auto is_per_channel = [&](const at::Tensor& tensor) {
    return !tensor.defined() ||
           (IsDenseFloat(tensor) && tensor.sizes() == weight.sizes().slice(0, 1));
  };
  const auto is_valid = [&](int axis) {
    const int64_t stride = layer.stride[axis];
    return stride > 0 && layer.dilation[axis] > 0 && layer.padding[axis] >= 0 &&
           layer.extra[axis] >= 0 &&
           (!layer.is_transposed ||
            (layer.groups == 1 && layer.dilation[axis] == 1 && layer.extra[axis] < stride &&
             weight.size(2 + axis) >= stride));
  };
  const auto& [scale, shift, mean, variance, epsilon] = layer.norm;
  return layer.groups > 0 && weight.size(0) % layer.groups == 0 && is_valid(0) && is_valid(1) &&
         mean.defined() == variance.defined() &&
         std::ranges::all_of(std::array{layer.bias, scale, shift, mean, variance}, is_per_channel);
}

std::unique_ptr<const PackedLayer> Pack(const ConvolutionLayer& layer, Epilogue epilogue,
                                        Precision precision) {
  return std::make_unique<PackedConvolution>(layer, epilogue, precision);
}

}  // namespace torchd
