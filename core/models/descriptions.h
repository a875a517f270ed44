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

// The config that a version needs as its module for the weights that `description` is about. Empty
// if `served_config` will do, or if the two are not of one built-in family and task.
std::string BuiltInModuleFor(std::string_view description, const std::string& served_config);

// Whether it is of a sentence model that has weights besides its encoder's.
bool HasWeightedSteps(std::string_view description);

// Names the settings in which `description` differs. Empty if none does, or if it is not valid.
std::string DifferencesFrom(const DescribedModule& module, std::string_view description);

// Fails if `description` differs from the module, and names the settings that differ.
absl::Status CheckDescription(std::string_view description, const DescribedModule& module);

// The same check, for a module that will take over the weights of `before`. A built-in sentence
// model may change its pooling, which uses no weights.
absl::Status CheckSameEncoder(const DescribedModule& module, const DescribedModule& before);

}  // namespace torchd
