// sentence-transformers' steps after the encoder. Internal to core/models.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

#include "core/module/eager/options.h"

namespace torchd {

// The key under which a config.json holds its folder's modules.json, each entry with its own
// config.json as "config".
inline constexpr const char* kSentenceModulesKey = "sentence_transformers_modules";
// The key that holds the `truncate_dim` of its config_sentence_transformers.json.
inline constexpr const char* kSentenceWidthKey = "sentence_transformers_truncate_dim";

class SentencePooling {
 public:
  // Empty if the config has no pooling. May throw.
  static std::optional<SentencePooling> From(const Options& config);

  int64_t WidthFor(int64_t token_width) const {
    return std::min(token_width * std::ssize(modes_), max_width_);
  }

  // The pooling's entries in BuiltIn::computation.
  std::map<std::string, std::string> Computation() const;

  // `mask` is true for real tokens, and false for padding.
  at::Tensor Pool(const at::Tensor& tokens, const at::Tensor& mask) const;

 private:
  void ReadModes(const Options& pooling);

  std::vector<std::string> modes_;
  bool normalize_ = false;
  int64_t max_width_ = INT64_MAX;
};

}  // namespace torchd
