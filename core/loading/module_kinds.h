// The kinds of module, as the store and the wire name them.

#pragma once

#include <string_view>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

inline constexpr std::string_view kTorchScript = "torchscript";
inline constexpr std::string_view kEager = "eager";
inline constexpr std::string_view kAotInductor = "aotinductor";

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file,
                                        c10::Device device);

}  // namespace torchd
