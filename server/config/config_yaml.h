#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "core/config/model_config.h"
#include "torchd/v1/model.pb.h"

namespace torchd {

// Gives the contents of a file that the config names.
using FileReader = absl::FunctionRef<absl::StatusOr<std::string>(const std::string& name)>;

// What a torchd.yaml is laid over.
struct ConfigBase {
  v1::ModelConfig settings;
  DeclaredValues declared;
};

// Reads a torchd.yaml, whose schema is the ModelConfig message. Errors name the line.
absl::StatusOr<ModelConfig> ParseConfigYaml(const std::string& text, FileReader read_file,
                                            const ConfigBase& base = {});

}  // namespace torchd
