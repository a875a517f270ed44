// Turns text into the ids that Python's `tokenizers` gives for it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/processing/tokenizer/added_tokens.h"
#include "core/processing/tokenizer/normalizers.h"
#include "core/processing/tokenizer/post_processor.h"
#include "core/processing/tokenizer/pre_tokenizers.h"
#include "core/processing/tokenizer/word_model.h"

namespace torchd {

struct Token {
  int32_t id = 0;
  uint32_t start = 0;  // in code points, within the token's own text
  uint32_t end = 0;
  int32_t type = 0;
  int text = 0;  // 0, or 1 for the second of a pair; -1 for a token that was added around them
};

struct Encoding {
  std::vector<Token> tokens;
  size_t cut_tokens = 0;  // how many were dropped to keep within the limit
};

// Immutable and thread-safe. Its methods may throw.
class Tokenizer {
 public:
  struct Framing {
    size_t max_tokens = SIZE_MAX;  // including the special tokens
    bool cuts_start = false;
    bool adds_special_tokens = true;
  };

  // From the contents of a tokenizer.json, whose own `truncation` and `padding` are ignored. With
  // `ignores_special`, a text such as "[SEP]" is ordinary text.
  explicit Tokenizer(const nlohmann::json& json, bool ignores_special = false);

  // The tokens of one text. REQUIRES: `text` is valid UTF-8.
  std::vector<Token> Cut(std::string_view text) const;

  // Shortens one or two results of Cut, the longer first, and adds the special tokens.
  Encoding Frame(std::span<const std::span<const Token>> texts, const Framing& framing) const;

  // -1 if there is no such token.
  int32_t IdOf(const std::string& token) const;
  std::string_view TextOf(int32_t id) const;

 private:
  void AddToken(int32_t id, const tokenizer::Text& text, tokenizer::Range range,
                std::vector<Token>& tokens) const;
  void AddWords(tokenizer::Text text, std::vector<Token>& tokens) const;

  const tokenizer::Normalizer normalize_;
  const tokenizer::PreTokenizer pre_tokenize_;
  const std::unique_ptr<const tokenizer::WordModel> model_;
  const tokenizer::AddedTokens added_;
  tokenizer::PostProcessor post_processor_;
};

}  // namespace torchd
