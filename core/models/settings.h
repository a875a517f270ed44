// Reads a transformers config.json. Internal to core/models.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/kernels/layer.h"
#include "core/module/eager/options.h"

namespace torchd {

// Notes each setting that is read through it as an entry of BuiltIn::computation. A size that only
// decides a tensor's shape is read from `config()`. Its methods may throw.
class ModelSettings {
 public:
  // Refuses a config that asks for code of its own. Unknown keys are ignored, as in transformers.
  // REQUIRES: `noted` outlives this.
  ModelSettings(Options config, std::map<std::string, std::string>& noted, std::string prefix = "");

  const Options& config() const { return config_; }
  // The settings under `key`.
  ModelSettings Under(const std::string& key, const std::string& noted_as) const;

  template <typename T>
  T Get(const std::string& key, const T& fallback) const {
    return Note(key, config_.Get(key, fallback));
  }
  int64_t Size(const std::string& key, int64_t fallback, int64_t least = 1) const {
    return Note(key, config_.Size(key, least, fallback));
  }
  Activation ActivationAt(const std::string& key, const std::string& fallback) const;
  int64_t LabelCount() const;

  // For a value that was worked out from the config.
  template <typename T>
  T Note(const std::string& name, T value) const {
    if constexpr (std::is_same_v<T, bool>) {
      noted_[prefix_ + name] = value ? "true" : "false";
    } else {
      noted_[prefix_ + name] = absl::StrCat(value);
    }
    return value;
  }

 private:
  const Options config_;
  std::map<std::string, std::string>& noted_;
  const std::string prefix_;
};

}  // namespace torchd
