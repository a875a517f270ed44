// The layers of the built-in architectures that can be packed.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "torch/nn/module.h"
#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/conv.h"
#include "torch/nn/modules/linear.h"

#include "core/kernels/layer.h"
#include "core/module/padding.h"
#include "core/module/value.h"
#include "core/module/weights/layer_recipe.h"

namespace torchd {

// Runs with LibTorch's operators until Use() supplies a packed layer. Its methods may throw.
class FusedLayer {
 public:
  // The outputs of `parts` are concatenated.
  FusedLayer(std::vector<torch::nn::Linear> parts, Activation activation);

  // `norm` may be null.
  FusedLayer(torch::nn::Conv2d convolution, torch::nn::BatchNorm2d norm, Activation activation);

  at::Tensor operator()(const at::Tensor& input, const at::Tensor& residual = {}) const;

  // Refers to the modules' tensors.
  LayerRecipe Recipe() const;

  void Use(std::shared_ptr<const PackedLayer> packed) { packed_ = std::move(packed); }
  bool is_packed() const { return packed_ != nullptr; }
  Precision precision() const { return is_packed() ? packed_->precision() : Precision::kFp32; }
  // False if a checkpoint left out a linear layer's optional tensors.
  bool has_weights() const;

 private:
  std::vector<torch::nn::Linear> parts_;
  torch::nn::Conv2d convolution_ = nullptr;
  torch::nn::BatchNorm2d norm_ = nullptr;
  Epilogue epilogue_;
  std::shared_ptr<const PackedLayer> packed_;
};

using FusedLayers = std::deque<FusedLayer>;

// Built-in architectures derive from this as well as from torch::nn::Module.
struct BuiltIn {
  FusedLayers fused;  // in the same order in every clone
  Padding padding;
  // The settings that affect answers, by their keys in config.json, with defaults filled in.
  std::map<std::string, std::string> computation;
};

// Adds a child module that only contains other modules, so that tensors get their Python names.
inline torch::nn::Module& AddGroup(torch::nn::Module& owner, std::string name, std::string type) {
  return *owner.register_module(std::move(name),
                                std::make_shared<torch::nn::Module>(std::move(type)));
}

// A built-in architecture that can skip work derives from this too. It must, if it sets
// Padding::is_free.
struct TakesHints {
  virtual ~TakesHints() = default;
  // May throw.
  virtual Values Forward(const Values& inputs, const RunHints& hints) = 0;
};

}  // namespace torchd
