// Programs from torch.export.save behind the Module interface. A program is translated into a
// TorchScript module, and from then on is cloned, optimised and run as one.
#pragma once

#include <string>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

absl::StatusOr<LoadedModule> LoadProgram(const ByteSource& file, c10::Device device);

// Saves the program in `file` again, with `weights` unless null.
absl::StatusOr<std::string> ExportProgram(const ByteSource& file, const StateDict* weights);

}  // namespace torchd
