// Eager modules behind the Module interface.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "core/format/byte_source.h"
#include "core/module/module.h"

namespace torchd {

// Builds the architecture that a config.json names, in eval mode.
absl::StatusOr<LoadedModule> LoadEagerModule(const ByteSource& config, c10::Device device);

// What decides the answers of a built-in architecture besides its tensors, by the config's keys.
// Empty for any other architecture. Fails as loading would.
absl::StatusOr<std::map<std::string, std::string>> BuiltInComputation(std::string_view config);

}  // namespace torchd
