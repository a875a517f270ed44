// Byte-pair encoding: starts from single characters, and merges neighbours in a learned order.
#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_split.h"

#include "core/base/text.h"
#include "core/processing/tokenizer/unicode.h"
#include "core/processing/tokenizer/word_model.h"

namespace torchd::tokenizer {
namespace {

class Bpe final : public WordModel {
 public:
  explicit Bpe(const nlohmann::json& json)
      : WordModel(json),
        prefix_(FromUtf8(JsonOr<std::string>(json, "continuing_subword_prefix", ""))),
        suffix_(FromUtf8(JsonOr<std::string>(json, "end_of_word_suffix", ""))),
        fuses_unknown_(JsonOr(json, "fuse_unk", false)),
        spells_bytes_(JsonOr(json, "byte_fallback", false)),
        takes_whole_words_(JsonOr(json, "ignore_merges", false)) {
    if (JsonOr(json, "dropout", 0.0) != 0) Reject("its dropout would make the tokens random");
    if (const nlohmann::json& unknown = JsonAt(json, "unk_token"); !unknown.is_null())
      unknown_ = vocabulary().Find(unknown.get<std::string>());
    merges_.reserve(json.at("merges").size());
    for (uint32_t rank = 0; const nlohmann::json& merge : json["merges"]) AddMerge(merge, rank++);
  }

  void Cut(std::u32string_view word, std::vector<Piece>& pieces) const override {
    const int32_t whole = takes_whole_words_ ? vocabulary().trie().Find(word) : Trie::kNone;
    if (whole != Trie::kNone) {
      pieces.push_back({whole, {0, static_cast<uint32_t>(word.size())}});
      return;
    }
    Spell(word, pieces);
    if (pieces.size() > 1) MergeAll(pieces);
  }

 private:
  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  void AddMerge(const nlohmann::json& merge, uint32_t rank) {
    using Pair = std::pair<std::string, std::string>;
    const Pair pair =
        merge.is_string()
            ? Pair(absl::StrSplit(merge.get_ref<const std::string&>(), absl::MaxSplits(' ', 1)))
            : merge.get<Pair>();
    const Trie& trie = vocabulary().trie();
    const std::u32string right = FromUtf8(pair.second);
    const Trie::Node left = trie.Walk(FromUtf8(pair.first));
    const std::pair ids(trie.ValueAt(left), trie.Find(right));
    const int32_t merged =
        trie.ValueAt(trie.Walk(right.substr(std::min(prefix_.size(), right.size())), left));
    if (std::min({ids.first, ids.second, merged}) == Trie::kNone)
      Reject("the merge of ", Quote(pair.first), " and ", Quote(pair.second),
             " is not in its vocab");
    merges_[ids] = {rank, merged};
  }

  // Gives each character its own token.
  void Spell(std::u32string_view word, std::vector<Piece>& pieces) const {
    const Trie& trie = vocabulary().trie();
    std::optional<Piece> unknown;  // held back, as the next character may join it
    const auto flush = [&] {
      if (unknown) pieces.push_back(*std::exchange(unknown, std::nullopt));
    };
    for (uint32_t i = 0; i < word.size(); ++i) {
      const std::u32string_view before = i > 0 ? std::u32string_view(prefix_) : U"";
      const std::u32string_view after = i + 1 == word.size() ? std::u32string_view(suffix_) : U"";
      const std::u32string_view code = word.substr(i, 1);
      const int32_t id = trie.ValueAt(trie.Walk(after, trie.Walk(code, trie.Walk(before))));
      if (id != Trie::kNone) {
        flush();
        pieces.push_back({id, {i, i + 1}});
        continue;
      }
      std::vector<int32_t> bytes;
      if (spells_bytes_)
        bytes = vocabulary().BytesOf(std::u32string(before).append(code).append(after));
      for (const int32_t byte : bytes) pieces.push_back({byte, {i, i + 1}});
      if (!bytes.empty() || !unknown_) continue;
      if (*unknown_ == Trie::kNone)
        Reject("it has a character that the tokenizer has no token for");
      if (!fuses_unknown_) flush();
      unknown = {*unknown_, {unknown ? unknown->range.start : i, i + 1}};
    }
    flush();
  }

  // A heap of the possible merges keeps a long word's time at n log n.
  void MergeAll(std::vector<Piece>& pieces) const {
    const uint32_t count = pieces.size();
    absl::InlinedVector<uint32_t, 32> next(count);
    absl::InlinedVector<uint32_t, 32> previous(count);
    absl::InlinedVector<std::pair<uint32_t, uint32_t>, 64> heap;  // ranks and places
    const auto merge_at = [&](uint32_t at) -> const Merge* {
      if (at >= count || next[at] >= count) return nullptr;
      const auto found = merges_.find(std::pair(pieces[at].id, pieces[next[at]].id));
      return found != merges_.end() ? &found->second : nullptr;
    };
    const auto offer = [&](uint32_t at) {
      if (const Merge* merge = merge_at(at)) {
        heap.emplace_back(merge->rank, at);
        std::ranges::push_heap(heap, std::greater());
      }
    };
    for (uint32_t at = 0; at < count; ++at) {
      next[at] = at + 1;
      previous[at] = at - 1;
      offer(at);
    }
    while (!heap.empty()) {
      std::ranges::pop_heap(heap, std::greater());
      const auto [rank, at] = heap.back();
      heap.pop_back();
      const Merge* merge = merge_at(at);
      if (merge == nullptr || merge->rank != rank) continue;  // an earlier merge took a part
      Piece& right = pieces[next[at]];
      pieces[at] = {merge->id, {pieces[at].range.start, right.range.end}};
      right.id = Trie::kNone;
      next[at] = next[next[at]];
      if (next[at] < count) previous[next[at]] = at;
      offer(previous[at]);
      offer(at);
    }
    std::erase_if(pieces, [](const Piece& piece) { return piece.id == Trie::kNone; });
  }

  const std::u32string prefix_;
  const std::u32string suffix_;
  const bool fuses_unknown_;
  const bool spells_bytes_;
  const bool takes_whole_words_;
  std::optional<int32_t> unknown_;  // without one, an unknown character is dropped
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
};

}  // namespace

std::unique_ptr<const WordModel> ReadBpe(const nlohmann::json& json) {
  return std::make_unique<Bpe>(json);
}

}  // namespace torchd::tokenizer
