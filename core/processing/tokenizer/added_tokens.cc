#include "core/processing/tokenizer/added_tokens.h"

#include <algorithm>
#include <ranges>

#include "core/processing/tokenizer/unicode.h"

namespace torchd::tokenizer {

AddedTokens::AddedTokens(const nlohmann::json& list, const Vocabulary& vocabulary,
                         const Normalizer& normalize, bool ignores_special)
    : ignores_special_(ignores_special) {
  int32_t next_id = vocabulary.size();
  std::vector<int32_t> order;
  for (const nlohmann::json& json : list) {
    const auto content = json.at("content").get<std::string>();
    if (content.empty()) continue;
    const auto [entry, is_new] = ids_.try_emplace(content, vocabulary.Find(content));
    if (entry->second == Trie::kNone) entry->second = next_id;
    next_id = std::max(next_id, entry->second + 1);
    if (is_new) order.push_back(entry->second);
    const bool is_special = JsonOr(json, "special", false);
    tokens_[entry->second] = {content,
                              JsonOr(json, "single_word", false),
                              JsonOr(json, "lstrip", false),
                              JsonOr(json, "rstrip", false),
                              is_special,
                              JsonOr(json, "normalized", !is_special)};
  }
  // Of two tokens that are the same once normalised, the earlier one wins.
  for (const int32_t id : std::views::reverse(order)) {
    const Token& token = tokens_[id];
    Text text;
    text.Add(FromUtf8(token.content), {});
    if (token.is_normalized) normalize(text);
    (token.is_normalized ? normalized_ : raw_).Set(text.codes(), id);
  }
}

std::vector<Piece> AddedTokens::Cut(const Text& text, bool is_normalized) const {
  const Trie& trie = is_normalized ? normalized_ : raw_;
  std::vector<Piece> pieces;
  uint32_t done = 0;
  for (uint32_t at = 0; at < text.size() && !trie.empty();) {
    const auto [id, size] = trie.LongestPrefix(text.codes().substr(at));
    Range range{at, at + size};
    at += std::max(size, 1U);
    if (id == Trie::kNone) continue;
    const Token& token = tokens_.at(id);
    const bool is_inside_word = (range.start > 0 && IsWordCharacter(text[range.start - 1])) ||
                                (range.end < text.size() && IsWordCharacter(text[range.end]));
    if ((token.is_whole_word && is_inside_word) || (token.is_special && ignores_special_)) continue;
    while (token.takes_spaces_before && range.start > done && IsSpace(text[range.start - 1]))
      --range.start;
    if (token.takes_spaces_after) range.end = std::max(range.end, done);
    while (token.takes_spaces_after && range.end < text.size() && IsSpace(text[range.end]))
      ++range.end;
    if (done < range.start) pieces.push_back({Trie::kNone, {done, range.start}});
    pieces.push_back({id, range});
    done = range.end;
  }
  if (done < text.size()) pieces.push_back({Trie::kNone, {done, text.size()}});
  return pieces;
}

int32_t AddedTokens::Find(const std::string& token) const {
  const auto found = ids_.find(token);
  return found != ids_.end() ? found->second : Trie::kNone;
}

std::string_view AddedTokens::TextOf(int32_t id) const {
  const auto found = tokens_.find(id);
  return found != tokens_.end() ? std::string_view(found->second.content) : "";
}

}  // namespace torchd::tokenizer
