// The architectures that libraries have registered. Thread-safe.

#pragma once

#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/module/eager/architecture.h"

namespace torchd {

// Null if no library has registered the name. The result lives as long as the process.
const Architecture* FindRegisteredArchitecture(const std::string& name);
std::vector<std::string> RegisteredArchitectureNames();

// Fails if a name was registered twice since the last call.
absl::Status CheckArchitecturesAreDistinct();

}  // namespace torchd
