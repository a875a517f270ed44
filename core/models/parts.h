// Adds layers to a built-in module under the names that Python gives them. Internal to core/models.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/module/eager/fused.h"

namespace torchd {

// A path is dotted, as in "encoder.layer.0.output". The modules along it are made as needed.
// Methods may throw.
class Parts {
 public:
  Parts(torch::nn::Module& root, FusedLayers& fused) : fused_(fused), groups_{{"", &root}} {}

  template <typename Layer>
  Layer Add(const std::string& path, Layer layer) {
    const auto [owner, name] = Split(path);
    return GroupAt(owner).register_module(name, std::move(layer));
  }

  at::Tensor AddParameter(const std::string& path, at::IntArrayRef sizes);

  // Linear layers, each a path and a number of outputs, whose outputs are concatenated.
  FusedLayer& AddLinear(const std::vector<std::pair<std::string, int64_t>>& layers, int64_t inputs,
                        bool has_bias, Activation activation = Activation::kNone);

  // Has a batch norm unless `norm_path` is empty.
  FusedLayer& AddConvolution(const std::string& path, const torch::nn::Conv2dOptions& options,
                             const std::string& norm_path = "",
                             Activation activation = Activation::kNone);

 private:
  static std::pair<std::string, std::string> Split(const std::string& path);
  torch::nn::Module& GroupAt(const std::string& path);

  FusedLayers& fused_;
  std::map<std::string, torch::nn::Module*> groups_;
};

// Throws "input 'NAME' is F32[2,3]; expected EXPECTED".
[[noreturn]] void RefuseInput(std::string_view name, const at::Tensor& tensor,
                              std::string_view expected);

}  // namespace torchd
