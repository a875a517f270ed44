// A ModelConfig as the store keeps it.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/config/model_config.h"

namespace torchd {

// The JSON spells out the defaults, so that a release with other defaults serves a stored version
// as before.
std::string ToJson(const ModelConfig& config);
absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json);

// Each setting as text, under its dotted key in torchd.yaml. Samples and gates appear as digests.
std::map<std::string, std::string> Settings(const ModelConfig& config);

}  // namespace torchd
