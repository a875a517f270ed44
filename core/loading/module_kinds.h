// The kinds of module, as the store and the wire name them.

#pragma once

#include <string_view>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/format/derived_source.h"
#include "core/module/module.h"

namespace torchd {

inline constexpr std::string_view kTorchScript = "torchscript";
inline constexpr std::string_view kProgram = "program";
inline constexpr std::string_view kEager = "eager";
inline constexpr std::string_view kAotInductor = "aotinductor";

// The kind of a module's file that is not a config.json. A .pt2 is a package if it has compiled
// code.
std::string_view KindOfArchive(std::string_view name, const SharedBytes& file);

absl::StatusOr<LoadedModule> LoadModule(std::string_view kind, const ByteSource& file,
                                        c10::Device device);

}  // namespace torchd
