// Scans the JSON that tensors are made of, several times as fast as nlohmann's parser. simdjson
// would need an index of 8 bytes for each element.
#pragma once

#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace torchd {

// `Handler` has OpenList(), CloseList(), and Take() for a bool, int64_t, uint64_t and double. Each
// returns false to stop the scan.
template <typename Handler>
class NumberListScanner {
 public:
  NumberListScanner(std::string_view text, Handler& handler)
      : at_(text.data()), end_(text.data() + text.size()), handler_(handler) {}

  // True if the text is nested lists of numbers, bools, NaN and the infinities (with or without
  // quotes), and the handler took them all. It gives no reason for false: ask a full parser.
  bool Scan() {
    size_t depth = 0;
    do {
      bool is_empty = false;
      while (!is_empty && Skip('[')) {
        ++depth;
        if (!handler_.OpenList()) return false;
        is_empty = IsNext(']');
      }
      if (depth == 0 || (!is_empty && !ScanElement())) return false;
      for (; depth > 0 && Skip(']'); --depth) {
        if (!handler_.CloseList()) return false;
      }
    } while (depth > 0 && Skip(','));
    return depth == 0 && at_ == end_;
  }

 private:
  char At(const char* place) const { return place < end_ ? *place : '\0'; }
  bool IsDigit(const char* place) const { return At(place) >= '0' && At(place) <= '9'; }

  // Skips white space first.
  bool IsNext(char letter) {
    while (At(at_) == ' ' || At(at_) == '\n' || At(at_) == '\r' || At(at_) == '\t') ++at_;
    return At(at_) == letter;
  }

  bool Skip(char letter) {
    if (!IsNext(letter)) return false;
    ++at_;
    return true;
  }

  bool SkipWord(std::string_view word) {
    if (!std::string_view(at_, end_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  template <typename Number>
  bool Read(Number& number) {
    const std::from_chars_result result = std::from_chars(at_, end_, number);
    if (result.ec != std::errc()) return false;
    at_ = result.ptr;
    return true;
  }

  bool ScanElement() {
    const int minus = At(at_) == '-' ? 1 : 0;
    const char* const digits = at_ + minus;
    const char* after = digits;
    while (IsDigit(after)) ++after;
    if (after == digits) return ScanWord();
    // std::from_chars takes "01" and "1.", which JSON does not.
    if (after - digits > 1 && *digits == '0') return false;
    if (At(after) == '.') {
      if (!IsDigit(after + 1)) return false;
    } else if (At(after) != 'e' && At(after) != 'E') {
      if (int64_t whole = 0; Read(whole)) return handler_.Take(whole);
      if (uint64_t whole = 0; Read(whole)) return handler_.Take(whole);
    }
    // std::from_chars would branch on the sign, which the processor cannot predict.
    at_ = digits;
    double magnitude = 0;
    return Read(magnitude) && handler_.Take(magnitude * (1 - (2 * minus)));
  }

  bool ScanWord() {
    if (SkipWord("true")) return handler_.Take(true);
    if (SkipWord("false")) return handler_.Take(false);
    if (SkipWord("NaN") || SkipWord(R"("NaN")")) return handler_.Take(std::nan(""));
    if (SkipWord("Infinity") || SkipWord(R"("Infinity")")) return handler_.Take(HUGE_VAL);
    return (SkipWord("-Infinity") || SkipWord(R"("-Infinity")")) && handler_.Take(-HUGE_VAL);
  }

  const char* at_;
  const char* const end_;
  Handler& handler_;
};

}  // namespace torchd
