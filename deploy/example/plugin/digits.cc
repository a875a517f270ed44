// The example's network as a C++ module. It takes the same checkpoints as the TorchScript one.
#include <cstdint>
#include <map>
#include <string>

#include "torch/nn/modules/linear.h"

#include "core/module/eager/register.h"

namespace {

class Digits : public torch::nn::Module {
 public:
  static constexpr bool kStateless = true;

  explicit Digits(const torchd::Options& options) {
    const int64_t width = options.Size("hidden_size");
    hidden_ = register_module("hidden", torch::nn::Linear(64, width));
    classes_ = register_module("classes", torch::nn::Linear(width, 10));
  }

  std::map<std::string, at::Tensor> forward(const at::Tensor& x) {
    const auto [confidence, digit] = classes_(hidden_(x / 16).relu()).softmax(-1).max(-1);
    return {{"digit", digit}, {"confidence", confidence}};
  }

 private:
  torch::nn::Linear hidden_ = nullptr;
  torch::nn::Linear classes_ = nullptr;
};

TORCHD_REGISTER_MODULE(Digits, "x");

}  // namespace
