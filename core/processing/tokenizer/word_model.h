// A tokenizer's third stage, which cuts a word into the tokens of a vocabulary. Internal to
// core/processing/tokenizer.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/processing/tokenizer/text.h"
#include "core/processing/tokenizer/trie.h"

namespace torchd::tokenizer {

class Vocabulary {
 public:
  // From a map of tokens to ids, or a list whose entries each start with a token. May throw.
  explicit Vocabulary(const nlohmann::json& json);

  const Trie& trie() const { return trie_; }
  // The number of tokens, which is less than the highest id if there are gaps.
  int32_t size() const { return size_; }
  // Trie::kNone if there is no such token.
  int32_t Find(std::string_view token) const;
  // Empty if there is no such token.
  std::string_view TextOf(int32_t id) const;

  // The tokens such as "<0x41>" that spell `codes` in UTF-8; empty if any of them is missing.
  std::vector<int32_t> BytesOf(std::u32string_view codes) const;

 private:
  Trie trie_;
  std::vector<std::string> texts_;  // by id
  int32_t size_ = 0;
};

struct Piece {
  int32_t id;
  Range range;  // within the word; never empty
};

// Thread-safe. Its methods may throw.
class WordModel {
 public:
  // From tokenizer.json's `model`.
  static std::unique_ptr<const WordModel> Read(const nlohmann::json& json);
  virtual ~WordModel() = default;

  const Vocabulary& vocabulary() const { return vocabulary_; }

  // REQUIRES: `pieces` is empty, and `word` is not.
  virtual void Cut(std::u32string_view word, std::vector<Piece>& pieces) const = 0;

 protected:
  explicit WordModel(const nlohmann::json& json) : vocabulary_(json.at("vocab")) {}

 private:
  const Vocabulary vocabulary_;
};

std::unique_ptr<const WordModel> ReadWordPiece(const nlohmann::json& json);
std::unique_ptr<const WordModel> ReadUnigram(const nlohmann::json& json);
std::unique_ptr<const WordModel> ReadBpe(const nlohmann::json& json);

}  // namespace torchd::tokenizer
