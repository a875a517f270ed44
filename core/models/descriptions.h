// Compares what a checkpoint's folder says about its model with the module that would run it. The
// same tensors can belong to another computation, such as one with more attention heads.
//
// A description is what DescriptionOf gives for a folder.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "core/base/status.h"

namespace torchd {

// The settings of transformers or timm that may decide answers, as text. Empty for other JSON.
std::map<std::string, std::string> SettingsIn(std::string_view description);

// An eager module sets `config`. Other kinds of module set `exported_from`.
struct DescribedModule {
  std::string config;                                // the text of its config.json
  std::map<std::string, std::string> exported_from;  // the original model's settings
};

// Fails if `description` differs from the module, and names the settings that differ.
absl::Status CheckDescription(std::string_view description, const DescribedModule& module);

// The same check, for a module that will take over the weights of `before`. A built-in sentence
// model may change its pooling, which uses no weights.
absl::Status CheckSameEncoder(const DescribedModule& module, const DescribedModule& before);

}  // namespace torchd
