#include "core/models/parts.h"

#include "ATen/ops/empty.h"
#include "absl/strings/str_cat.h"

#include "core/module/value.h"
#include "core/tensor/errors.h"

namespace torchd {

std::pair<std::string, std::string> Parts::Split(const std::string& path) {
  const size_t dot = path.rfind('.');
  return {dot == std::string::npos ? "" : path.substr(0, dot), path.substr(dot + 1)};
}

torch::nn::Module& Parts::GroupAt(const std::string& path) {
  if (!groups_.contains(path)) {
    const auto [owner, name] = Split(path);
    groups_[path] = &AddGroup(GroupAt(owner), name, "Module");
  }
  return *groups_[path];
}

at::Tensor Parts::AddParameter(const std::string& path, at::IntArrayRef sizes) {
  const auto [owner, name] = Split(path);
  return GroupAt(owner).register_parameter(name, at::empty(sizes));
}

FusedLayer& Parts::AddLinear(const std::vector<std::pair<std::string, int64_t>>& layers,
                             int64_t inputs, bool has_bias, Activation activation) {
  std::vector<torch::nn::Linear> parts;
  parts.reserve(layers.size());
  for (const auto& [path, outputs] : layers)
    parts.push_back(
        Add(path, torch::nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(has_bias))));
  return fused_.emplace_back(parts, activation);
}

FusedLayer& Parts::AddConvolution(const std::string& path, const torch::nn::Conv2dOptions& options,
                                  const std::string& norm_path, Activation activation) {
  const torch::nn::Conv2d convolution = Add(path, torch::nn::Conv2d(options));
  torch::nn::BatchNorm2d norm = nullptr;
  if (!norm_path.empty()) norm = Add(norm_path, torch::nn::BatchNorm2d(options.out_channels()));
  return fused_.emplace_back(convolution, norm, activation);
}

void RefuseInput(std::string_view name, const at::Tensor& tensor, std::string_view expected) {
  throw BadInputError(
      absl::StrCat("input '", name, "' is ", Describe(Value(tensor)), "; expected ", expected));
}

}  // namespace torchd
