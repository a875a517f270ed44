// sentence-transformers' steps after the encoder. Internal to core/module/eager.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

#include "core/module/eager/options.h"

namespace torchd {

// The key under which a config.json holds its folder's modules.json, each entry with its own
// config.json as "config".
inline constexpr const char* kSentenceModulesKey = "sentence_transformers_modules";

class SentencePooling {
 public:
  // Empty if the config has no pooling. May throw.
  static std::optional<SentencePooling> From(const Options& config);

  int64_t WidthFor(int64_t token_width) const { return token_width * std::ssize(modes_); }

  // `mask` is true for each token that counts.
  at::Tensor Pool(const at::Tensor& tokens, const at::Tensor& mask) const;

 private:
  void ReadModes(const Options& pooling);

  std::vector<std::string> modes_;
  bool normalize_ = false;
};

}  // namespace torchd
