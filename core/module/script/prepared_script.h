// A TorchScript module with its weights, and its replicas. Internal to core/module/script.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <vector>

#include "core/module/module.h"
#include "core/module/script/method.h"

namespace torchd {

// `master` is what the methods take as `self`. May throw.
std::unique_ptr<PreparedModule> PrepareScript(c10::IValue master, std::vector<ScriptMethod> methods,
                                              c10::Device device, HeldWeights weights);

// Implements Module::Optimize.
absl::StatusOr<std::unique_ptr<Blueprint>> OptimizeScript(const c10::IValue& prototype,
                                                          const std::vector<ScriptMethod>& methods,
                                                          WeightReader& weights);

}  // namespace torchd
