#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include "core/base/status.h"
#include "core/tensor/scope.h"
#include "core/version/version.h"

namespace torchd {

struct RunResult {
  absl::StatusOr<Values> outputs;  // dense, detached, and sharing nothing with the replica
  ScopeUsage usage;
  bool wrote_to_itself = false;
  bool was_abandoned = false;  // the run was stopped, through no fault of the model
};

enum class State : uint8_t { kReset, kKeep };

// Runs a replica once, inside a scope. Several requests are joined along their first dimension. If
// `replica` is null, a new one is cloned. With kReset, `replica` is afterwards either null or
// equivalent to a fresh clone. If the requests are for several versions that share `version`'s
// prepared module, `owners` has the version of each. `wanted` is for RunHints::outputs.
RunResult RunInScope(const Version& version, std::unique_ptr<Replica>& replica,
                     std::string_view method, std::span<const Values* const> requests, State state,
                     std::function<bool()> is_abandoned,
                     std::span<const Version* const> owners = {},
                     std::span<const std::string> wanted = {});

}  // namespace torchd
