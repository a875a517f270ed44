// TorchScript behind the Module interface.
#pragma once

#include <string>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

// Loads what torch.jit.save wrote, in eval mode.
absl::StatusOr<LoadedModule> LoadScriptModule(const ByteSource& file, c10::Device device);

// Saves the module in `file` again: in eval mode, on the CPU, and with `weights` unless null.
absl::StatusOr<std::string> ExportScriptModule(const ByteSource& file, const StateDict* weights);

}  // namespace torchd
