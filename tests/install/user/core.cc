// Gives a TorchScript module a checkpoint, and prints its clone's digit for a blank image.
#include <exception>
#include <iostream>

#include "ATen/ops/zeros.h"

#include "core/checkpoint/tree.h"
#include "core/module/eager/clone.h"
#include "core/module/module_state.h"
#include "core/module/script/script_module.h"
#include "core/tensor/clone.h"
#include "core/tensor/kind.h"

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  const auto module = torchd::ScriptModule::Load(*torchd::OpenFile(argv[1]).value()).value();
  torchd::ModuleState(module).Load(argv[2], {}).value();
  const auto forward = module.Clone().value().FindMethod("forward").value();
  const torchd::Values outputs = forward.Call({{"x", at::zeros({1, 64})}}).value();
  std::cout << outputs[0].tensor()->item<int64_t>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
