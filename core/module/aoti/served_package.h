// AOTInductor packages behind the Module interface.
#pragma once

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

// Loads what torch._inductor.aoti_compile_and_package wrote.
absl::StatusOr<LoadedModule> LoadPackage(const ByteSource& file, c10::Device device);

}  // namespace torchd
