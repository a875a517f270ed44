#include "core/processing/tokenizer/charsmap.h"

#include <unicode/brkiter.h>
#include <unicode/utf16.h>

#include <cstring>
#include <memory>

#include "absl/strings/escaping.h"

#include "core/base/text.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd::tokenizer {
namespace {

// `tokenizers` looks up a grapheme as a whole only if its UTF-8 is shorter than this.
constexpr size_t kLongGrapheme = 6;

// A unit of the trie has a label, a flag for a key that ends there, and an offset to its children.
constexpr uint32_t kLabelBits = 0x800000FF;
constexpr uint32_t kEndsKey = 0x100;
constexpr uint32_t kValueBits = 0x7FFFFFFF;
uint32_t ChildrenOffset(uint32_t unit) { return (unit >> 10U) << ((unit & 0x200U) != 0 ? 8U : 0U); }

// Combining marks start at U+0300, and below that only CR and LF join.
bool SurelyBreaks(char32_t before, char32_t after) {
  return before < 0x300 && after < 0x300 && (before != '\r' || after != '\n');
}

template <typename Visit>
void ForEachGrapheme(std::u32string_view text, Visit visit) {
  if (text.size() == 1) return visit(text);
  thread_local const std::unique_ptr<icu::BreakIterator> breaks = [] {
    UErrorCode error = U_ZERO_ERROR;
    return std::unique_ptr<icu::BreakIterator>(
        icu::BreakIterator::createCharacterInstance(icu::Locale::getRoot(), error));
  }();
  icu::UnicodeString units;
  for (const char32_t code : text) units.append(static_cast<UChar32>(code));
  breaks->setText(units);
  for (int32_t unit = 0; !text.empty();) {
    size_t size = 0;
    for (const int32_t end = breaks->next(); unit < end; ++size) unit += U16_LENGTH(text[size]);
    visit(text.substr(0, size));
    text.remove_prefix(size);
  }
}

}  // namespace

Charsmap::Charsmap(std::string_view base64) {
  std::string bytes;
  uint32_t size = 0;
  if (absl::Base64Unescape(base64, &bytes) && bytes.size() >= sizeof(size))
    std::memcpy(&size, bytes.data(), sizeof(size));
  if (size < sizeof(uint32_t) || size > bytes.size() - sizeof(size))
    Reject("precompiled_charsmap is damaged");
  units_.resize(size / sizeof(uint32_t));
  std::memcpy(units_.data(), bytes.data() + sizeof(size), units_.size() * sizeof(uint32_t));
  replacements_ = bytes.substr(sizeof(size) + size);
}

std::optional<std::string_view> Charsmap::Find(std::string_view bytes) const {
  uint32_t node = ChildrenOffset(units_[0]);
  for (const unsigned char byte : bytes) {
    node ^= byte;
    if (byte == 0 || node >= units_.size() || (units_[node] & kLabelBits) != byte) break;
    const uint32_t unit = units_[node];
    node ^= ChildrenOffset(unit);
    if ((unit & kEndsKey) == 0) continue;
    const size_t start = node < units_.size() ? units_[node] & kValueBits : SIZE_MAX;
    if (start > replacements_.size() || !IsUtf8(replacements_.c_str() + start))
      Reject("the tokenizer's precompiled_charsmap is damaged");
    return replacements_.c_str() + start;
  }
  return std::nullopt;
}

void Charsmap::AddGrapheme(std::u32string_view grapheme, Edits& edits) const {
  std::string bytes;
  for (const char32_t code : grapheme.substr(0, kLongGrapheme)) AppendUtf8(code, bytes);
  if (const auto found = bytes.size() < kLongGrapheme ? Find(bytes) : std::nullopt) {
    edits.Replace(grapheme.size(), FromUtf8(*found));
    if (edits.list.size() > Text::kMaxSize) Reject("the tokenizer's rules make it too long");
  } else if (grapheme.size() == 1) {
    edits.list.push_back({grapheme[0], 1});
  } else {
    for (size_t i = 0; i < grapheme.size(); ++i) AddGrapheme(grapheme.substr(i, 1), edits);
  }
}

void Charsmap::Normalize(Text& text) const {
  Edits edits;
  edits.list.reserve(text.size());
  for (uint32_t start = 0, end = 1; end <= text.size(); ++end) {
    if (end < text.size() && !SurelyBreaks(text[end - 1], text[end])) continue;
    ForEachGrapheme(text.codes({start, end}),
                    [&](std::u32string_view grapheme) { AddGrapheme(grapheme, edits); });
    start = end;
  }
  edits.ApplyTo(text);
}

}  // namespace torchd::tokenizer
