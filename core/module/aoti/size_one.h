// Whether a package can take a batch of one. Internal to core/module/aoti.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/module/aoti/input_rules.h"
#include "core/module/aoti/size_guards.h"
#include "core/module/value.h"

namespace torchd {

// Runs a fresh replica, without enforcing kAssumedLeast.
using TrialRun = absl::FunctionRef<absl::StatusOr<Values>(const Values&)>;

// A package compiled for sizes of 2 and up usually works for size 1, but may read out of bounds.
// Returns the symbols for which the output at size 1 is a prefix of the output at size 2. Sizes
// that `guards` require to be equal are tried together. May throw.
std::set<std::string> SymbolsThatMayBeOne(const std::vector<InputRule>& rules,
                                          const SizeGuards& guards, TrialRun run);

}  // namespace torchd
