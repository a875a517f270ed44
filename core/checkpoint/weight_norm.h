// Weight norm keeps a weight as a length and a direction. A module from which it has been removed
// needs the weight itself.
#pragma once

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"

#include "core/format/contents.h"

namespace torchd {

// Replaces each length and direction with the weight that they stand for, which is worked out when
// it is read. `dtype_of` takes the weight's name and the direction's dtype, and gives the weight's
// dtype, or nullopt to leave the pair as it is. Returns whether it replaced any.
bool FoldWeightNorms(Contents& dict,
                     absl::FunctionRef<std::optional<DType>(const std::string&, DType)> dtype_of);

}  // namespace torchd
