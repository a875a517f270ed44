#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "ATen/core/ivalue.h"
#include "absl/status/statusor.h"

#include "core/kernels/precision.h"
#include "core/module/script/method.h"

namespace torchd {

struct OptimizedScript {
  std::vector<ScriptMethod> methods;
  c10::IValue state;  // what the methods take in place of `self`
  size_t packed_layers = 0;
  size_t weight_bytes = 0;
};

// Fails as PreparedModule::Optimize does. May throw. REQUIRES: no other thread uses `module`.
absl::StatusOr<OptimizedScript> OptimizeScript(std::span<const ScriptMethod> methods,
                                               const c10::IValue& module, Precision precision);

}  // namespace torchd
