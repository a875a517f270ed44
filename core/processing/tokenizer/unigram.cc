// SentencePiece's model: the tokens whose scores have the highest sum.
#include <algorithm>

#include "absl/container/inlined_vector.h"

#include "core/processing/tokenizer/word_model.h"

namespace torchd::tokenizer {
namespace {

// An unknown character scores this much less than the rarest token.
constexpr double kUnknownPenalty = 10;

class Unigram final : public WordModel {
 public:
  explicit Unigram(const nlohmann::json& json)
      : WordModel(json),
        unknown_(JsonOr(json, "unk_id", Trie::kNone)),
        spells_bytes_(JsonOr(json, "byte_fallback", false)) {
    if (!json["vocab"].is_array() || json["vocab"].empty())
      Reject("its vocab must be a list of tokens and scores");
    for (const nlohmann::json& entry : json["vocab"]) scores_.push_back(entry.at(1).get<double>());
    if (unknown_ < Trie::kNone || unknown_ >= vocabulary().size()) Reject("unk_id is out of range");
    unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
  }

  void Cut(std::u32string_view word, std::vector<Piece>& pieces) const override {
    const Paths best = BestPaths(word);
    for (uint32_t end = word.size(); end > 0;) {
      const int32_t id = best[end].id;
      Range range{best[end].start, end};
      // Unknown characters in a row become one token.
      while (id == unknown_ && range.start > 0 && best[range.start].id == unknown_)
        range.start = best[range.start].start;
      end = range.start;
      if (id != unknown_) {
        pieces.push_back({id, range});
        continue;
      }
      const std::vector<int32_t> ids = IdsOfUnknown(word.substr(range.start, range.size()));
      for (const int32_t id : std::views::reverse(ids)) pieces.push_back({id, range});
    }
    std::ranges::reverse(pieces);
  }

 private:
  // The best way to reach a place in the word, by its last token.
  struct Path {
    double score = 0;
    uint32_t start = UINT32_MAX;
    int32_t id = 0;
  };
  using Paths = absl::InlinedVector<Path, 32>;

  Paths BestPaths(std::u32string_view word) const {
    Paths best(word.size() + 1);
    for (uint32_t start = 0; start < word.size(); ++start) {
      const auto offer = [&](uint32_t size, int32_t id, double score) {
        Path& path = best[start + size];
        score += best[start].score;
        if (path.start == UINT32_MAX || score > path.score) path = {score, start, id};
      };
      bool is_known = false;
      vocabulary().trie().ForEachPrefix(word.substr(start), Trie::kRoot, [&](Trie::Match match) {
        offer(match.size, match.value, scores_[match.value]);
        is_known |= match.size == 1;
      });
      if (!is_known) offer(1, unknown_, unknown_score_);
    }
    return best;
  }

  std::vector<int32_t> IdsOfUnknown(std::u32string_view codes) const {
    if (unknown_ == Trie::kNone) Reject("it has a character that the tokenizer has no token for");
    if (const int32_t id = vocabulary().trie().Find(codes); id != Trie::kNone) return {id};
    std::vector<int32_t> ids;
    if (spells_bytes_) ids = vocabulary().BytesOf(codes);
    return ids.empty() ? std::vector{unknown_} : ids;
  }

  const int32_t unknown_;
  const bool spells_bytes_;
  std::vector<double> scores_;  // by id
  double unknown_score_;
};

}  // namespace

std::unique_ptr<const WordModel> ReadUnigram(const nlohmann::json& json) {
  return std::make_unique<Unigram>(json);
}

}  // namespace torchd::tokenizer
