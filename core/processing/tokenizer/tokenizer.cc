#include "core/processing/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "core/base/text.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd {
namespace {

using tokenizer::Piece;
using tokenizer::PostProcessor;
using tokenizer::Range;
using tokenizer::Text;
using tokenizer::Trie;

// How many tokens of each text fit in `room`. The longer text gives way first.
std::array<size_t, 2> SizesWithin(size_t room, std::array<size_t, 2> sizes) {
  if (sizes[0] + sizes[1] <= room) return sizes;
  const size_t longer = sizes[0] > sizes[1] ? 0 : 1;
  sizes[1 - longer] = std::min(sizes[1 - longer], room / 2);
  sizes[longer] = room - sizes[1 - longer];
  return sizes;
}

uint32_t CountLeadingBlanks(const auto& codes) {
  const auto is_blank = [](char32_t code) {
    return code == tokenizer::kByteLevelSpace || tokenizer::IsSpace(code);
  };
  return std::ranges::find_if_not(codes, is_blank) - codes.begin();
}

}  // namespace

Tokenizer::Tokenizer(const nlohmann::json& json, bool ignores_special)
    : normalize_(tokenizer::ReadNormalizer(JsonAt(json, "normalizer"))),
      pre_tokenize_(tokenizer::ReadPreTokenizer(JsonAt(json, "pre_tokenizer"))),
      model_(tokenizer::WordModel::Read(json.at("model"))),
      added_(JsonAt(json, "added_tokens"), model_->vocabulary(), normalize_, ignores_special) {
  post_processor_.Read(JsonAt(json, "post_processor"), [this](const std::string& token) {
    const int32_t id = IdOf(token);
    if (id == Trie::kNone) Reject("its vocabulary lacks ", Quote(token));
    return id;
  });
}

std::vector<Token> Tokenizer::Cut(std::string_view text) const {
  Text whole;
  whole.Reserve(text.size());
  for (const char32_t code : tokenizer::FromUtf8(text))
    whole.Add(code, {whole.size(), whole.size() + 1});
  std::vector<Token> tokens;
  for (const Piece& outer : added_.Cut(whole, /*is_normalized=*/false)) {
    if (outer.id != Trie::kNone) {
      AddToken(outer.id, whole, outer.range, tokens);
      continue;
    }
    Text part = whole.Slice(outer.range);
    normalize_(part);
    for (const Piece& inner : added_.Cut(part, /*is_normalized=*/true)) {
      if (inner.id != Trie::kNone) {
        AddToken(inner.id, part, inner.range, tokens);
      } else {
        AddWords(part.Slice(inner.range), tokens);
      }
    }
  }
  return tokens;
}

void Tokenizer::AddWords(Text text, std::vector<Token>& tokens) const {
  const Range all{0, text.size()};
  tokenizer::Words words{std::move(text), {all}};
  pre_tokenize_(words);
  std::vector<Piece> pieces;
  for (const Range word : words.ranges) {
    pieces.clear();
    model_->Cut(words.text.codes(word), pieces);
    for (const auto& [id, range] : pieces)
      AddToken(id, words.text, {word.start + range.start, word.start + range.end}, tokens);
  }
}

void Tokenizer::AddToken(int32_t id, const Text& text, Range range,
                         std::vector<Token>& tokens) const {
  auto [start, end] = text.origin(range);
  if (post_processor_.trims_offsets) {
    const uint32_t leading = CountLeadingBlanks(text.codes(range));
    const uint32_t trailing = CountLeadingBlanks(std::views::reverse(text.codes(range)));
    const bool is_first = tokens.empty() || start == 0;
    if (!is_first || leading != 1 || !post_processor_.keeps_first_space)
      start = std::min(start + leading, end);
    if (end >= trailing) end = std::max(end - trailing, start);
  }
  tokens.push_back({id, start, end});
}

Encoding Tokenizer::Frame(std::span<const std::span<const Token>> texts,
                          const Framing& framing) const {
  const auto& slots = texts.size() > 1 ? post_processor_.pair : post_processor_.single;
  const size_t added =
      framing.adds_special_tokens ? std::ranges::count(slots, -1, &PostProcessor::Slot::text) : 0;
  const std::array whole = {texts[0].size(), texts.size() > 1 ? texts[1].size() : 0};
  const auto kept = SizesWithin(framing.max_tokens - std::min(added, framing.max_tokens), whole);
  Encoding encoding{.cut_tokens = whole[0] + whole[1] - kept[0] - kept[1]};
  encoding.tokens.reserve(added + kept[0] + kept[1]);
  for (const auto& [text, id, type] : slots) {
    if (text < 0) {
      if (framing.adds_special_tokens) encoding.tokens.push_back({id, 0, 0, type, text});
      continue;
    }
    for (const Token& token :
         framing.cuts_start ? texts[text].last(kept[text]) : texts[text].first(kept[text]))
      encoding.tokens.push_back({token.id, token.start, token.end, type, text});
  }
  return encoding;
}

int32_t Tokenizer::IdOf(const std::string& token) const {
  const int32_t id = added_.Find(token);
  return id != Trie::kNone ? id : model_->vocabulary().Find(token);
}

std::string_view Tokenizer::TextOf(int32_t id) const {
  const std::string_view added = added_.TextOf(id);
  return added.empty() ? model_->vocabulary().TextOf(id) : added;
}

}  // namespace torchd
