// Tokens such as "[MASK]", which are found in a text before it is cut into words. Internal to
// core/processing/tokenizer.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "core/processing/tokenizer/normalizers.h"
#include "core/processing/tokenizer/word_model.h"

namespace torchd::tokenizer {

// Thread-safe.
class AddedTokens {
 public:
  // From tokenizer.json's `added_tokens`. As in `tokenizers`, a token that the vocabulary lacks
  // gets the next free id, whatever id the file states. May throw.
  AddedTokens(const nlohmann::json& list, const Vocabulary& vocabulary, const Normalizer& normalize,
              bool ignores_special);

  // Cuts `text` into added tokens, and the text between them, which has the id Trie::kNone. Each
  // token is looked for either before the text is normalised, or after.
  std::vector<Piece> Cut(const Text& text, bool is_normalized) const;

  // Trie::kNone if there is no such token.
  int32_t Find(const std::string& token) const;
  // Empty if there is no such token.
  std::string_view TextOf(int32_t id) const;

 private:
  struct Token {
    std::string content;
    bool is_whole_word = false;
    bool takes_spaces_before = false;
    bool takes_spaces_after = false;
    bool is_special = false;
    bool is_normalized = false;
  };

  const bool ignores_special_;
  absl::flat_hash_map<int32_t, Token> tokens_;
  absl::flat_hash_map<std::string, int32_t> ids_;
  Trie raw_, normalized_;
};

}  // namespace torchd::tokenizer
