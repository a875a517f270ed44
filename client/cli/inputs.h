// predict's NAME=VALUE arguments.
#pragma once

#include <string>

#include "core/base/status.h"
#include "core/format/array.h"
#include "torchd/v1/model.pb.h"

namespace torchd::cli {

// `text` is a .npy or .json file, or inline JSON. `method` says whether the input is a tensor, and
// which dtype plain JSON numbers should take. JSON for a list, tuple or dict gives its members.
absl::StatusOr<PlainValues> ParseInput(const std::string& name, const std::string& text,
                                       const v1::MethodInfo& method);

}  // namespace torchd::cli
