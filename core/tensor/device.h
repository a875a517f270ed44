#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "c10/core/Device.h"

namespace torchd {

// The device that `name` stands for, such as "cpu" or "cuda:1", if LibTorch has it. An accelerator
// without an index is the first.
absl::StatusOr<c10::Device> FindDevice(const std::string& name);

}  // namespace torchd
