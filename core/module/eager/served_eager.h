// Eager modules behind the Module interface.
#pragma once

#include "absl/status/statusor.h"

#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

// Builds the architecture that a config.json names, in eval mode.
absl::StatusOr<LoadedModule> LoadEagerModule(const ByteSource& config, c10::Device device);

}  // namespace torchd
