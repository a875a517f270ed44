// Text on its way through a tokenizer. Internal to core/processing/tokenizer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/processing/assets.h"

namespace torchd::tokenizer {

// Counts code points.
struct Range {
  uint32_t start = 0;
  uint32_t end = 0;

  uint32_t size() const { return end - start; }
};

// Code points, each with the range of the original text that it came from.
class Text {
 public:
  // A file's rules could otherwise multiply a text without end.
  static constexpr size_t kMaxSize = size_t{8} << 20U;

  uint32_t size() const { return codes_.size(); }
  char32_t operator[](size_t index) const { return codes_[index]; }
  char32_t& operator[](size_t index) { return codes_[index]; }
  std::u32string_view codes() const { return codes_; }
  std::u32string_view codes(Range range) const { return codes().substr(range.start, range.size()); }
  Range origin(size_t index) const { return origins_[index]; }
  // REQUIRES: `range` is not empty.
  Range origin(Range range) const {
    return {origins_[range.start].start, origins_[range.end - 1].end};
  }

  void Reserve(size_t size) {
    codes_.reserve(size);
    origins_.reserve(size);
  }

  void Add(char32_t code, Range origin) {
    if (codes_.size() == kMaxSize) Reject("the tokenizer's rules make it too long");
    codes_.push_back(code);
    origins_.push_back(origin);
  }

  void Add(std::u32string_view codes, Range origin) {
    for (const char32_t code : codes) Add(code, origin);
  }

  void Add(const Text& other, Range range) {
    for (uint32_t i = range.start; i < range.end; ++i) Add(other[i], other.origin(i));
  }

  Text Slice(Range range) const {
    Text slice;
    slice.codes_ = codes(range);
    slice.origins_.assign(origins_.begin() + range.start, origins_.begin() + range.end);
    return slice;
  }

  // Replaces each code point with what `write(code, origin, result)` adds to `result`.
  template <typename Write>
  void Rewrite(Write write) {
    Text result;
    result.Reserve(size());
    for (uint32_t i = 0; i < size(); ++i) write(codes_[i], origins_[i], result);
    *this = std::move(result);
  }

 private:
  std::u32string codes_;
  std::vector<Range> origins_;
};

// Builds a text from one whose characters are joined, split or reordered. Origins are handed out by
// position, as `tokenizers` does it, so the two give the same offsets.
class Edits {
 public:
  struct Edit {
    char32_t code;
    int taken;  // how many of the old characters this one stands for; 0 if it is inserted
  };

  void Replace(size_t old_size, std::u32string_view codes) {
    for (size_t i = 0; i < codes.size(); ++i) list.push_back({codes[i], i < old_size ? 1 : 0});
    if (codes.size() < old_size && !list.empty())
      list.back().taken += static_cast<int>(old_size - codes.size());
  }

  void ApplyTo(Text& text) const {
    Text result;
    result.Reserve(list.size());
    for (size_t next = 0; const auto [code, taken] : list) {
      const size_t source = taken > 0 || next == 0 ? next : next - 1;
      result.Add(code, text.origin(std::min<size_t>(source, text.size() - 1)));
      next += taken;
    }
    text = std::move(result);
  }

  std::vector<Edit> list;
};

}  // namespace torchd::tokenizer
