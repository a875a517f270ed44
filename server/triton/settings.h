// The settings of a config.pbtxt that torchd does not act on, each in words.
#pragma once

#include <string>
#include <vector>

#include "inference/model_config.pb.h"

namespace torchd {

// Those without which the model's answers would differ.
std::vector<std::string> Blockers(const inference::ModelConfig& config);

// Those that only tune.
std::vector<std::string> IgnoredSettings(const inference::ModelConfig& config);

}  // namespace torchd
