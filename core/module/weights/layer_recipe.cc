#include "core/module/weights/layer_recipe.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace torchd {

std::vector<at::Tensor*> LayerRecipe::tensors() {
  std::vector<at::Tensor*> all;
  if (auto* convolution = std::get_if<ConvolutionLayer>(&layer)) {
    auto& [scale, shift, mean, variance, epsilon] = convolution->norm;
    all = {&convolution->weight, &convolution->bias, &scale, &shift, &mean, &variance};
  } else {
    for (auto& [weight, bias] : std::get<Linear>(layer)) all.insert(all.end(), {&weight, &bias});
  }
  std::erase_if(all, [](const at::Tensor* tensor) { return !tensor->defined(); });
  return all;
}

std::vector<at::Tensor> LayerRecipe::tensors() const {
  LayerRecipe copy = *this;
  std::vector<at::Tensor> all;
  for (const at::Tensor* tensor : copy.tensors()) all.push_back(*tensor);
  return all;
}

bool LayerRecipe::CanPack() const {
  if (const auto* convolution = std::get_if<ConvolutionLayer>(&layer))
    return torchd::CanPack(*convolution);
  return std::ranges::all_of(std::get<Linear>(layer),
                             [](const LinearLayer& part) { return torchd::CanPack(part); });
}

bool LayerRecipe::GainsFromLowPrecision() const {
  const auto* convolution = std::get_if<ConvolutionLayer>(&layer);
  const at::Tensor weight = tensors()[0];
  return torchd::GainsFromLowPrecision(weight.size(0), weight.size(1),
                                       convolution != nullptr ? convolution->groups : 1);
}

bool LayerRecipe::IsExact() const {
  const auto* convolution = std::get_if<ConvolutionLayer>(&layer);
  return convolution == nullptr ||
         (!convolution->norm.mean.defined() &&
          (!convolution->may_lose_zeros || convolution->weight.size(-1) != 3));
}

std::string LayerRecipe::Identity(absl::FunctionRef<std::string(const c10::Storage&)> name) const {
  std::string identity =
      absl::StrCat(epilogue.activation, " ", reinterpret_cast<uintptr_t>(epilogue.sum));
  for (const at::Tensor& tensor : tensors()) {
    absl::StrAppend(&identity, "|", name(tensor.storage()), "|", tensor.storage_offset(), " ",
                    absl::StrJoin(tensor.sizes(), ","), " ", absl::StrJoin(tensor.strides(), ","));
  }
  if (const auto* convolution = std::get_if<ConvolutionLayer>(&layer)) {
    const auto& [weight, bias, stride, padding, dilation, groups, is_transposed, extra, norm,
                 may_lose_zeros, depth] = *convolution;
    for (const ConvolutionLayer::Pair& pair : {stride, padding, dilation, extra})
      absl::StrAppend(&identity, " ", pair[0], " ", pair[1]);
    for (const int64_t each : {depth.stride, depth.padding, depth.dilation})
      absl::StrAppend(&identity, " ", each);
    absl::StrAppend(&identity, " ", groups, " ", std::bit_cast<uint64_t>(norm.epsilon), " ",
                    is_transposed, may_lose_zeros, bias.defined(), norm.weight.defined(),
                    norm.bias.defined());
  }
  return identity;
}

void LayerRecipe::Join() {
  auto* const parts = std::get_if<Linear>(&layer);
  if (parts == nullptr || parts->size() == 1) return;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
  for (const auto& [weight, bias] : *parts) {
    weights.push_back(weight);
    biases.push_back(bias);
  }
  *parts = {{at::cat(weights), biases[0].defined() ? at::cat(biases) : at::Tensor()}};
}

std::unique_ptr<const PackedLayer> LayerRecipe::Pack(Precision precision) const {
  const auto* convolution = std::get_if<ConvolutionLayer>(&layer);
  return convolution != nullptr ? torchd::Pack(*convolution, epilogue, precision)
                                : torchd::Pack(std::get<Linear>(layer)[0], epilogue, precision);
}

}  // namespace torchd
