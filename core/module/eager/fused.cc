#include "core/module/eager/fused.h"

#include <utility>

namespace torchd {
namespace {

namespace nn = torch::nn;

template <typename Function>
at::Tensor JoinParts(const std::vector<nn::Linear>& parts, int64_t dim, Function of_part) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(parts.size());
  for (const nn::Linear& part : parts) tensors.push_back(of_part(part));
  return tensors.size() == 1 ? tensors[0] : at::cat(tensors, dim);
}

void EmptyParameters(const nn::Module& module) {
  for (const at::Tensor& parameter : module.parameters()) parameter.set_data(at::empty({0}));
}

}  // namespace

FusedLayer::FusedLayer(std::vector<nn::Linear> parts, Activation activation)
    : parts_(std::move(parts)), epilogue_{activation} {}

FusedLayer::FusedLayer(nn::Conv2d convolution, nn::BatchNorm2d norm, Activation activation)
    : convolution_(std::move(convolution)), norm_(std::move(norm)), epilogue_{activation} {}

at::Tensor FusedLayer::operator()(const at::Tensor& input, const at::Tensor& residual) const {
  if (packed_ != nullptr) return packed_->Run(input, residual);
  if (!parts_.empty()) {
    const auto run = [&](const nn::Linear& part) { return part.ptr()->forward(input); };
    return epilogue_.Apply(JoinParts(parts_, -1, run), residual);
  }
  const at::Tensor output = convolution_.ptr()->forward(input);
  return epilogue_.Apply(norm_ ? norm_.ptr()->forward(output) : output, residual);
}

std::shared_ptr<const PackedLayer> FusedLayer::TakePacked(Precision precision) {
  const auto pack = [&](const auto& layer) -> std::shared_ptr<const PackedLayer> {
    if (!CanPack(layer)) return nullptr;
    std::shared_ptr<const PackedLayer> packed = Pack(layer, epilogue_, precision);
    for (const nn::Linear& part : parts_) EmptyParameters(*part);
    if (convolution_) EmptyParameters(*convolution_);
    return packed;
  };
  if (!parts_.empty()) {
    return pack(LinearLayer{JoinParts(parts_, 0, [](const auto& part) { return part->weight; }),
                            JoinParts(parts_, 0, [](const auto& part) { return part->bias; })});
  }
  const auto& options = convolution_->options;
  ConvolutionLayer layer{.weight = convolution_->weight,
                         .bias = convolution_->bias,
                         .stride = *options.stride(),
                         .padding = *std::get<torch::ExpandingArray<2>>(options.padding()),
                         .dilation = *options.dilation(),
                         .groups = options.groups(),
                         .may_lose_zeros = true};
  if (norm_) {
    layer.norm = {norm_->weight, norm_->bias, norm_->running_mean, norm_->running_var,
                  norm_->options.eps()};
  }
  return pack(layer);
}

}  // namespace torchd
