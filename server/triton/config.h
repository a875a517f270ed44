// What a Triton config.pbtxt means to torchd. docs/reference/triton.md lists each setting.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "inference/model_config.pb.h"

#include "core/base/status.h"
#include "server/config/config_yaml.h"

namespace torchd {

struct TritonConfig {
  inference::ModelVersionPolicy policy;
  std::string module_file;           // in each numbered folder; empty for model.pt or model.pt2
  ModelConfig base;                  // what a torchd.yaml is laid over
  std::vector<std::string> ignored;  // a note for each setting that torchd ignores
};

// Refuses a config with unsupported settings that would change the answers, and lists them all.
absl::StatusOr<TritonConfig> ParseTritonConfig(std::string_view text, std::string_view model,
                                               FileReader read_file);

}  // namespace torchd
