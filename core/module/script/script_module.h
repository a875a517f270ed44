#pragma once

#include "absl/status/statusor.h"

#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

// Loads what torch.jit.save wrote, onto the CPU and in eval mode.
absl::StatusOr<LoadedModule> LoadScriptModule(const ByteSource& file);

}  // namespace torchd
