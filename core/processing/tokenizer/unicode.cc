#include "core/processing/tokenizer/unicode.h"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"

namespace torchd::tokenizer {
namespace {

// The major versions of Unicode that the library's tables have.
constexpr int kCategoriesAge = 8;
constexpr int kNormalizationAge = 9;
constexpr int kRegexAge = 16;

UChar32 ForIcu(char32_t code) { return static_cast<UChar32>(code); }

bool IsKnownTo(int version, char32_t code) {
  UVersionInfo age;
  u_charAge(ForIcu(code), age);
  return age[0] <= version;
}

bool IsIn(uint32_t categories, int version, char32_t code) {
  return (U_GET_GC_MASK(ForIcu(code)) & categories) != 0 && IsKnownTo(version, code);
}

// For the few characters whose category has changed since.
bool IsAmong(std::u32string_view codes, char32_t code) {
  return std::ranges::count(codes, code) > 0;
}

const icu::Normalizer2& TablesOf(bool for_compatibility) {
  static const std::array tables = [] {
    UErrorCode error = U_ZERO_ERROR;
    return std::array{icu::Normalizer2::getNFCInstance(error),
                      icu::Normalizer2::getNFKCInstance(error)};
  }();
  return *tables[for_compatibility ? 1 : 0];
}

}  // namespace

std::u32string FromUtf8(std::string_view text) {
  std::u32string codes;
  codes.reserve(text.size());
  for (size_t i = 0; i < text.size();) {
    UChar32 code = 0;
    U8_NEXT_UNSAFE(text, i, code);
    codes.push_back(code);
  }
  return codes;
}

void AppendUtf8(char32_t code, std::string& text) {
  std::array<uint8_t, U8_MAX_LENGTH> bytes{};
  size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, code);
  text.append(bytes.begin(), bytes.begin() + size);
}

bool IsSpace(char32_t code) {
  return code < 0x80 ? absl::ascii_isspace(code) : u_isUWhiteSpace(ForIcu(code)) != 0;
}

bool IsNumber(char32_t code) { return (U_GET_GC_MASK(ForIcu(code)) & U_GC_N_MASK) != 0; }

bool IsWordCharacter(char32_t code) {
  return (u_isUAlphabetic(ForIcu(code)) != 0 && IsKnownTo(kRegexAge, code)) ||
         IsIn(U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK, kRegexAge, code) ||
         u_hasBinaryProperty(ForIcu(code), UCHAR_JOIN_CONTROL) != 0;
}

bool IsPunctuation(char32_t code) {
  if (code < 0x80) return absl::ascii_ispunct(code);
  return IsIn(U_GC_P_MASK, kCategoriesAge, code) || IsAmong(U"\u166D\U000111C9", code);
}

bool IsControl(char32_t code) {
  if (code < 0x80) return absl::ascii_iscntrl(code);
  return IsIn(U_GC_CC_MASK | U_GC_CF_MASK | U_GC_CO_MASK, kCategoriesAge, code);
}

bool IsNonSpacingMark(char32_t code) {
  return code >= 0x300 && IsIn(U_GC_MN_MASK, kCategoriesAge, code) !=
                              IsAmong(U"\u1734\u1885\u1886\uA9BD\U000111C9\U0001171E", code);
}

bool IsMark(char32_t code) {
  return code >= 0x300 &&
         IsIn(U_GC_M_MASK, kNormalizationAge, code) != IsAmong(U"\u1CF2\u1CF3\U000111C9", code);
}

bool IsIdeograph(char32_t code) {
  constexpr auto kRanges = std::to_array<std::pair<char32_t, char32_t>>({{0x3400, 0x4DBF},
                                                                         {0x4E00, 0x9FFF},
                                                                         {0xF900, 0xFAFF},
                                                                         {0x20000, 0x2A6DF},
                                                                         {0x2A700, 0x2B81F},
                                                                         {0x2B920, 0x2CEAF},
                                                                         {0x2F800, 0x2FA1F}});
  return code >= kRanges[0].first && std::ranges::any_of(kRanges, [code](const auto& range) {
           return code >= range.first && code <= range.second;
         });
}

char32_t ToLower(char32_t code) {
  return code < 0x80 ? absl::ascii_tolower(code) : u_tolower(ForIcu(code));
}

std::u32string Decomposition(char32_t code, bool for_compatibility) {
  icu::UnicodeString parts;
  std::u32string codes;
  if (code < 0xA0 || TablesOf(for_compatibility).getDecomposition(ForIcu(code), parts) == 0 ||
      !IsKnownTo(kNormalizationAge, code))
    return codes;
  for (int32_t i = 0; i < parts.length(); i = parts.moveIndex32(i, 1))
    codes.push_back(parts.char32At(i));
  return codes;
}

int CombiningClass(char32_t code) {
  const int combining_class = code < 0x300 ? 0 : u_getCombiningClass(ForIcu(code));
  return combining_class != 0 && IsKnownTo(kNormalizationAge, code) ? combining_class : 0;
}

char32_t Composition(char32_t first, char32_t second) {
  if (second < 0x300) return 0;
  const UChar32 composed = TablesOf(false).composePair(ForIcu(first), ForIcu(second));
  return composed > 0 && IsKnownTo(kNormalizationAge, composed) ? composed : 0;
}

}  // namespace torchd::tokenizer
