// SentencePiece's compiled table of replacements. Internal to core/processing/tokenizer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/processing/tokenizer/text.h"

namespace torchd::tokenizer {

// Thread-safe. Its methods may throw.
class Charsmap {
 public:
  // The table is a 4-byte size, a double-array trie of that size over UTF-8 keys, and then the
  // replacements, each ended by a zero byte.
  explicit Charsmap(std::string_view base64);

  void Normalize(Text& text) const;

 private:
  // The replacement for the shortest key that `bytes` starts with, which is what `tokenizers`
  // takes.
  std::optional<std::string_view> Find(std::string_view bytes) const;
  void AddGrapheme(std::u32string_view grapheme, Edits& edits) const;

  std::vector<uint32_t> units_;
  std::string replacements_;
};

}  // namespace torchd::tokenizer
