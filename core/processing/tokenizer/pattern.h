// What Replace and Split look for. Internal to core/processing/tokenizer.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/processing/tokenizer/text.h"

struct re_pattern_buffer;

namespace torchd::tokenizer {

// Thread-safe. Its methods may throw.
class Pattern {
 public:
  // From {"String": ...} or {"Regex": ...}. Regular expressions are Oniguruma's, as in
  // `tokenizers`.
  explicit Pattern(const nlohmann::json& json);

  // The matches do not overlap, and are in order.
  std::vector<Range> FindAll(std::u32string_view text) const;

 private:
  std::u32string literal_;
  std::shared_ptr<re_pattern_buffer> regex_;
};

}  // namespace torchd::tokenizer
