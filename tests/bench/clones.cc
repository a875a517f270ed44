// bench_clones eager|script GENERATIONS SECONDS: clones a module of 20 linear layers, and the
// clone, that many times. Prints the microseconds that it then takes to clone the last one.
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "torch/csrc/jit/api/module.h"
#include "torch/nn/modules/linear.h"

#include "core/module/eager/clone.h"
#include "core/module/script/script_module.h"

namespace {

struct Net : torch::nn::Module {
  Net() {
    for (int i = 0; i < 20; ++i) register_module(std::to_string(i), torch::nn::Linear(256, 256));
  }
};

torchd::ScriptModule AsScript(const Net& net) {
  torch::jit::Module script("__torch__.Net");
  for (const auto& child : net.named_children()) {
    torch::jit::Module layer("__torch__.Linear");
    for (const auto& item : child.value()->named_parameters())
      layer.register_parameter(item.key(), item.value(), /*is_buffer=*/false);
    script.register_module(child.key(), layer);
  }
  return torchd::ScriptModule::FromValue(script._ivalue()).value();
}

template <typename Module, typename Clone>
void Measure(Module module, const Clone& clone, const std::vector<std::string>& arguments) {
  for (int i = std::stoi(arguments.at(2)); i > 0; --i) module = clone(module);
  const absl::Time start = absl::Now();
  int runs = 0;
  for (; absl::Now() - start < absl::Seconds(std::stod(arguments.at(3))); ++runs) clone(module);
  std::cout << absl::ToDoubleMicroseconds(absl::Now() - start) / runs << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv, argv + argc);
    if (arguments.at(1) == "eager") {
      Measure(
          std::make_shared<Net>(),
          [](const auto& net) { return torchd::CloneModuleAs(*net).value(); }, arguments);
    } else {
      Measure(AsScript(Net()), [](const auto& net) { return net.Clone().value(); }, arguments);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
