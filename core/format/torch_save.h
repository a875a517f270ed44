// Reads torch.save's files without executing them. Skips anything that is not a tensor, a number, a
// string, a list or a dict.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

// `record` opens a file of the zip archive, such as "data.pkl".
absl::StatusOr<Contents> ReadTorchSave(
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> record);

// The form from before PyTorch 1.6: five pickles, then the storages.
absl::StatusOr<Contents> ReadOldTorchSave(const SharedBytes& file);

}  // namespace torchd
