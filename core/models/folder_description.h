#pragma once

#include <string>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/model_layout.h"

namespace torchd {

// The folder's config.json, merged with any settings in its other files that would change Python's
// answers, so that a version's module is one file. Returns config.json unchanged if there is
// nothing to merge, and "" if it does not exist.
absl::StatusOr<std::string> DescriptionOf(const DescribingFiles& files);

// Whether a sentence-transformers folder still lacks modules.json, which is written last.
inline bool AwaitsItsSteps(absl::FunctionRef<bool(const char*)> has) {
  return has("config_sentence_transformers.json") && !has("modules.json");
}

}  // namespace torchd
