// A ModelConfig as the store keeps it.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "core/config/model_config.h"

namespace torchd {

// It spells out every default, so a later release's cannot change it.
std::string ToJson(const ModelConfig& config);
absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json);

// Each setting as text, under its dotted key in torchd.yaml. A digest stands for a sample or a
// gate.
std::map<std::string, std::string> Settings(const ModelConfig& config);

}  // namespace torchd
