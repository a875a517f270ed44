// bench_kinds eager|script untracked|none|kinds SECONDS: prints the microseconds that a loop of
// 1,000 additions of 4-element tensors takes. "untracked" calls LibTorch alone; the others go as a
// request does, to a model whose config declares no kinds, or with a kind on the input.
#include <iostream>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/time/clock.h"
#include "torch/csrc/jit/api/module.h"

#include "core/loading/module_kinds.h"
#include "core/module/eager/register.h"
#include "core/module/script/script_module.h"
#include "core/tensor/buffer_pool.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace {

struct Adder : torch::nn::Module {
  static constexpr bool kStateless = true;

  at::Tensor forward(const at::Tensor& x) const {
    at::Tensor sum = x;
    for (int i = 0; i < 1000; ++i) sum = sum + x;
    return sum;
  }
};
TORCHD_REGISTER_MODULE(Adder, "x");

void Run(const std::vector<std::string>& arguments) {
  const bool is_eager = arguments.at(1) == "eager";
  const std::string& mode = arguments.at(2);
  torch::jit::Module script("__torch__.Adder");
  script.define(
      "def forward(self, x):\n  y = x\n  for _ in range(1000):\n    y = y + x\n  return y\n");
  const auto file = torchd::StringSource(
      is_eager ? R"({"architecture": "Adder"})"
               : torchd::ScriptModule::FromValue(script._ivalue())->Save().value());
  const auto module =
      torchd::LoadModule(is_eager ? "eager" : "torchscript", *file, at::kCPU).value().module;
  torchd::Memo memo;
  const torchd::KindHierarchy no_kinds;
  torchd::WeightReader no_weights(module->layout(), {}, no_kinds, memo);
  const auto prepared = module->Prepare(no_weights).value();
  const auto replica = prepared->Clone().value();

  const c10::InferenceMode inference;
  const torchd::BufferPool pool(size_t{1} << 20U);
  const at::Tensor x = at::ones({4});
  const bool has_kinds = mode == "kinds";
  if (has_kinds) torchd::SetKind(x, torchd::KindHierarchy::Create({{"a", {}}})->Find("a").value());
  const Adder eager;
  const auto loop = [&] {
    const torchd::Scope scope;
    if (mode == "untracked") return is_eager ? eager.forward(x) : script.forward({x}).toTensor();
    const torchd::KindTracking tracking(has_kinds);
    return *replica->Run("forward", {{"x", x}}).value()[0].tensor();
  };
  for (int run = 0; run < 10; ++run)
    ABSL_CHECK(loop()[3].item<float>() == 1001 && bool{torchd::KindOf(loop())} == has_kinds);
  const absl::Time start = absl::Now();
  int runs = 0;
  for (; absl::Now() - start < absl::Seconds(std::stod(arguments.at(3))); ++runs) loop();
  std::cout << absl::ToDoubleMicroseconds(absl::Now() - start) / runs << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    Run({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
