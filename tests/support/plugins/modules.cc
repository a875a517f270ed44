// Eager modules for the daemon's tests. Mlp and Accumulator are as in tests/support/modules.py.
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "torch/nn/modules/embedding.h"
#include "torch/nn/modules/linear.h"

#include "core/module/eager/register.h"

namespace {

namespace nn = torch::nn;

struct Layers : nn::Module {
  static constexpr bool kStateless = true;

  at::Tensor Apply(const at::Tensor& x) { return second(first(x).tanh()); }

  nn::Linear first = register_module("first", nn::Linear(4, 8));
  nn::Linear second = register_module("second", nn::Linear(8, 3));
};

struct Mlp : Layers {
  at::Tensor forward(const at::Tensor& x) { return Apply(x); }
};
TORCHD_REGISTER_MODULE(Mlp, "x");

// Wrongly declared stateless.
struct Accumulator : Layers {
  at::Tensor forward(const at::Tensor& x) { return Apply(x + total.add_(x.sum(0))); }

  at::Tensor total = register_buffer("total", at::zeros({4}));
};
TORCHD_REGISTER_MODULE(Accumulator, "x");

struct Scaled : Layers, torchd::CloneFinalizer {
  void FinalizeClone() override { scale.copy_(first->weight.norm()); }

  at::Tensor forward(const at::Tensor& x) { return Apply(x) * scale; }

  at::Tensor scale = register_buffer("scale", at::zeros({}));
};
TORCHD_REGISTER_MODULE(Scaled, "x");

// LibTorch goes on listing the tensor that the assignment replaces.
struct TiedByAssignment : nn::Module {
  TiedByAssignment() { head->weight = embedding->weight; }

  at::Tensor forward(const at::Tensor& x) { return head(embedding(x.argmax(-1)) + x); }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(10, 4));
  nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(4, 10).bias(false)));
};
TORCHD_REGISTER_MODULE(TiedByAssignment, "x");

struct TiedByData : TiedByAssignment {
  TiedByData() { head->named_parameters()["weight"].set_data(embedding->weight); }
};
TORCHD_REGISTER_MODULE(TiedByData, "x");

struct Counter : nn::Module {
  explicit Counter(const torchd::Options& options) : calls(options.Get<int64_t>("start", 0)) {}

  at::Tensor forward(const at::Tensor& x) { return x + ++calls; }

  int64_t calls;
};
TORCHD_REGISTER_MODULE(Counter, "x");

struct Everything : nn::Module {
  using Result = std::tuple<std::vector<at::Tensor>, std::map<std::string, double>, std::string,
                            std::optional<int64_t>>;

  static Result Compute(const std::vector<at::Tensor>& xs, double scale) {
    Result result;
    for (const at::Tensor& x : xs) std::get<0>(result).push_back(x * scale);
    return result;
  }

  Result forward(const std::vector<at::Tensor>& xs, std::optional<double> scale,
                 const std::map<std::string, double>& table,
                 std::tuple<std::string, bool> text) const {
    if (std::get<1>(text)) throw 42;  // NOLINT(bugprone-std-exception-baseclass): under test
    Result result = Compute(xs, scale.value_or(1));
    std::get<1>(result) = table;
    std::get<2>(result) = std::get<0>(text) + (is_training() ? " in training" : " in eval");
    return result;
  }
};
TORCHD_REGISTER_MODULE(Everything, "xs", "scale", "table", "text");

}  // namespace
