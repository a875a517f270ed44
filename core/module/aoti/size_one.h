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

// Runs a fresh replica, without checking the least sizes.
using TrialRun = absl::FunctionRef<absl::StatusOr<Values>(const Values&)>;

// A package compiled for sizes from 2 usually works for 1, but may read past its inputs, and does
// not say which. These are the symbols for which its answer at 1 is the start of its answer at 2.
// Sizes that `guards` require to be equal are tried together. May throw.
std::set<std::string> SymbolsThatMayBeOne(const std::vector<InputRule>& rules,
                                          const SizeGuards& guards, TrialRun run);

}  // namespace torchd
