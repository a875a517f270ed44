#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "core/format/model_layout.h"

namespace torchd {

// A folder may describe its model in several files. This gives its config.json with whatever else
// would change Python's answers merged in, so that a version's module is one file. It is the file
// as it is if there is nothing to merge, and empty if there is none. Refuses an adapter.
absl::StatusOr<std::string> DescriptionOf(const DescribingFiles& files);

// sentence-transformers writes modules.json last, after the weights. `has` takes a file's name.
inline bool AwaitsItsSteps(absl::FunctionRef<bool(const char*)> has) {
  return has("config_sentence_transformers.json") && !has("modules.json");
}

}  // namespace torchd
