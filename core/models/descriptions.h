// Compares what a checkpoint's folder says about its model with the module that would run it. The
// same tensors can belong to another computation, such as one with more attention heads.
//
// A description is what DescriptionOf gives for a folder.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace torchd {

// The settings of transformers or timm that may decide answers, as text. Empty for other JSON.
std::map<std::string, std::string> SettingsIn(std::string_view description);

// An eager module has the first, and any other kind the second.
struct DescribedModule {
  std::string config;  // its file
  std::map<std::string, std::string>
      exported_from;  // the settings of the model that it was made from
};

// Names the settings that differ.
absl::Status CheckDescription(std::string_view description, const DescribedModule& module);

// The same, for a module that is to take over the weights of the one `before`. A built-in sentence
// model may pool in another way, as that uses no weights.
absl::Status CheckSameEncoder(const DescribedModule& module, const DescribedModule& before);

}  // namespace torchd
