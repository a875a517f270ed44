#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "c10/core/Device.h"

namespace torchd {

// Parses a name such as "cpu" or "cuda:1", and checks that the device exists. "cuda" is "cuda:0".
absl::StatusOr<c10::Device> FindDevice(const std::string& name);

}  // namespace torchd
