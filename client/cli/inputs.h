// The inputs of `torchctl predict`.
#pragma once

#include <span>
#include <string>

#include "core/base/status.h"
#include "core/format/array.h"
#include "torchd/v1/inference.pb.h"

namespace torchd::cli {

// In both functions, each of `assignments` is NAME=VALUE.

// The method that the daemon will call. Its name is empty if there is none.
v1::MethodInfo MethodFor(const v1::GetModelResponse& model, const std::string& method,
                         std::span<const std::string> assignments);

// The method's types decide how each VALUE is read. A list or a dict becomes a value for each
// member, and a name that is repeated adds to a list of texts or images.
absl::StatusOr<PlainValues> ParseInputs(std::span<const std::string> assignments,
                                        const v1::MethodInfo& method);

}  // namespace torchd::cli
