// BERT's model: the longest token that fits, again and again.
#include "core/base/text.h"
#include "core/processing/tokenizer/unicode.h"
#include "core/processing/tokenizer/word_model.h"

namespace torchd::tokenizer {
namespace {

class WordPiece final : public WordModel {
 public:
  explicit WordPiece(const nlohmann::json& json)
      : WordModel(json),
        max_word_size_(JsonOr<size_t>(json, "max_input_chars_per_word", 100)),
        continuation_(vocabulary().trie().Walk(
            FromUtf8(JsonOr<std::string>(json, "continuing_subword_prefix", "##")))) {
    const auto unknown = JsonOr<std::string>(json, "unk_token", "[UNK]");
    unknown_ = vocabulary().Find(unknown);
    if (unknown_ == Trie::kNone) Reject("its vocabulary lacks ", Quote(unknown));
  }

  void Cut(std::u32string_view word, std::vector<Piece>& pieces) const override {
    for (uint32_t start = 0; start < word.size();) {
      const auto [id, size] = vocabulary().trie().LongestPrefix(
          word.substr(start), start == 0 ? Trie::kRoot : continuation_);
      if (id == Trie::kNone || word.size() > max_word_size_) {
        pieces = {{unknown_, {0, static_cast<uint32_t>(word.size())}}};
        return;
      }
      pieces.push_back({id, {start, start + size}});
      start += size;
    }
  }

 private:
  const size_t max_word_size_;
  const Trie::Node continuation_;
  int32_t unknown_;
};

}  // namespace

std::unique_ptr<const WordModel> ReadWordPiece(const nlohmann::json& json) {
  return std::make_unique<WordPiece>(json);
}

}  // namespace torchd::tokenizer
