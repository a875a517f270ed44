// A tokenizer's second stage, which cuts text into words. Internal to core/processing/tokenizer.
#pragma once

#include <functional>
#include <vector>

#include "core/processing/tokenizer/text.h"

namespace torchd::tokenizer {

struct Words {
  Text text;
  std::vector<Range> ranges;  // none is empty
};

using PreTokenizer = std::function<void(Words&)>;

// From tokenizer.json's `pre_tokenizer`, which may be null. Throws for a type that is unknown.
PreTokenizer ReadPreTokenizer(const nlohmann::json& json);

// ByteLevel writes each byte as a printable character. This is the one for a space.
inline constexpr char32_t kByteLevelSpace = U'Ġ';

}  // namespace torchd::tokenizer
