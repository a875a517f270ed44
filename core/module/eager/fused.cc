#include "core/module/eager/fused.h"

#include <utility>

namespace torchd {
namespace nn = torch::nn;

FusedLayer::FusedLayer(std::vector<nn::Linear> parts, Activation activation)
    : parts_(std::move(parts)), epilogue_{activation} {}

FusedLayer::FusedLayer(nn::Conv2d convolution, nn::BatchNorm2d norm, Activation activation)
    : convolution_(std::move(convolution)), norm_(std::move(norm)), epilogue_{activation} {}

at::Tensor FusedLayer::operator()(const at::Tensor& input, const at::Tensor& residual) const {
  if (packed_ != nullptr) return packed_->Run(input, residual);
  if (!parts_.empty()) {
    std::vector<at::Tensor> outputs;
    outputs.reserve(parts_.size());
    for (const nn::Linear& part : parts_) outputs.push_back(part.ptr()->forward(input));
    return epilogue_.Apply(outputs.size() == 1 ? outputs[0] : at::cat(outputs, -1), residual);
  }
  const at::Tensor output = convolution_.ptr()->forward(input);
  return epilogue_.Apply(norm_ ? norm_.ptr()->forward(output) : output, residual);
}

bool FusedLayer::has_weights() const {
  return is_packed() || std::ranges::all_of(parts_, [](const nn::Linear& part) {
           return part->weight.numel() > 0 && (!part->bias.defined() || part->bias.numel() > 0);
         });
}

LayerRecipe FusedLayer::Recipe() const {
  if (!parts_.empty()) {
    LayerRecipe::Linear linear;
    for (const nn::Linear& part : parts_) linear.push_back({part->weight, part->bias});
    return {linear, epilogue_};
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
  return {layer, epilogue_};
}

}  // namespace torchd
