// The texts, pairs of texts or images of one request. Internal to core/processing.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

#include "core/processing/feed.h"
#include "core/processing/tasks/arguments.h"
#include "core/tensor/memory_budget.h"

namespace torchd {

// Several threads may work on it, each on another item. Its methods may throw.
// REQUIRES: the constructor's arguments outlive it.
class Items {
 public:
  // What a task does where its request does not say.
  struct Habits {
    bool uses_default_prompt = false;
    bool keeps_long_texts = false;  // whole, as no module will see them
  };

  // The inputs and outputs that every task for texts has.
  static void AddTextSpecs(Signature& signature);

  Items(const Feed& feed, const Arguments& arguments, Habits habits);

  size_t size() const { return items_.size(); }
  bool are_images() const { return are_images_; }
  // For errors, such as "input 'text.3'".
  std::string NameOf(size_t index) const;

  // Tokenizes the item, and keeps the result.
  void Encode(size_t index);
  // REQUIRES: Encode has been called for the item, if it is a text.
  absl::StatusOr<Values> ModuleInputs(size_t index, MemoryBudget& budget);
  const Encoding& encoding(size_t index) const { return encodings_[index]; }
  // The text that a token's offsets are in. `which` is its Token::text.
  std::string TextOf(size_t index, int which = 0) const;
  // How many of an encoding's first tokens sentence-transformers takes for the prompt's.
  size_t PromptTokens();

  // Adds the outputs `tokens` and `truncated`, for texts.
  void AddCounts(Values& outputs) const;

 private:
  std::span<const Token> QueryTokens();

  const Feed& feed_;
  const bool are_images_;
  const std::span<const NamedValue* const> items_;
  const std::span<const NamedValue* const> pairs_;
  const std::optional<std::string> query_;  // comes before each item
  const size_t max_item_tokens_;
  std::string prompt_;
  Tokenizer::Framing framing_;
  bool refuses_long_texts_ = false;
  std::vector<Encoding> encodings_;

  absl::Mutex mutex_;
  std::optional<std::vector<Token>> query_tokens_ ABSL_GUARDED_BY(mutex_);
  std::optional<size_t> prompt_tokens_ ABSL_GUARDED_BY(mutex_);
};

// Where each code point of `text` starts, in bytes, followed by the text's size.
std::vector<uint32_t> ByteOffsetsIn(std::string_view text);

}  // namespace torchd
