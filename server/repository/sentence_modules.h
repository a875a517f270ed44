#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace torchd {

// A sentence-transformers folder describes its model in several files. This gives its config.json
// with the others inside, so that a version's module is one file. `read` takes a path within the
// folder, and gives "" for a file that is absent.
absl::StatusOr<std::string> MergeSentenceModules(
    absl::FunctionRef<absl::StatusOr<std::string>(const std::string&)> read);

}  // namespace torchd
