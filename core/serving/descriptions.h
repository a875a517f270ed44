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

// Names the settings that differ. `module_config` is an eager module's file, and is empty for any
// other kind, whose settings are those that it was `exported_from`.
absl::Status CheckDescription(std::string_view description, std::string_view module_config,
                              const std::map<std::string, std::string>& exported_from);

}  // namespace torchd
