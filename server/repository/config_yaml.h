#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "core/serving/model_config.h"

namespace torchd {

// Gives the contents of a file that the config names.
using FileReader = absl::FunctionRef<absl::StatusOr<std::string>(const std::string& name)>;

// Reads a torchd.yaml, whose schema is the ModelConfig message. Errors name the line.
absl::StatusOr<ModelConfig> ParseConfigYaml(const std::string& text, FileReader read_file);

}  // namespace torchd
