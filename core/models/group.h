#pragma once

#include <memory>
#include <string>
#include <utility>

#include "torch/nn/module.h"

namespace torchd {

// Adds a child module that only contains other modules, so that tensors get their Python names.
inline torch::nn::Module& AddGroup(torch::nn::Module& owner, std::string name, std::string type) {
  return *owner.register_module(std::move(name),
                                std::make_shared<torch::nn::Module>(std::move(type)));
}

}  // namespace torchd
