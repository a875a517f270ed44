// The settings of a config.pbtxt that torchd does not support. Each is given as a message.
#pragma once

#include <string>
#include <vector>

#include "inference/model_config.pb.h"

namespace torchd {

// Settings that change the model's answers, so torchd refuses the model.
std::vector<std::string> Blockers(const inference::ModelConfig& config);

// Settings that only tune the server, so torchd ignores them.
std::vector<std::string> IgnoredSettings(const inference::ModelConfig& config);

}  // namespace torchd
