#include "core/processing/tokenizer/pre_tokenizers.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "core/base/text.h"
#include "core/processing/tokenizer/pattern.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd::tokenizer {
namespace {

constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of a delimiter.
enum class Behavior : uint8_t {
  kRemoved,
  kIsolated,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous,
};

Behavior BehaviorOf(const nlohmann::json& json) {
  constexpr std::array kNames = {"Removed", "Isolated", "MergedWithPrevious", "MergedWithNext",
                                 "Contiguous"};
  const auto name = JsonOr<std::string>(json, "behavior", "Isolated");
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) Reject("torchd has no behavior ", Quote(name));
  return static_cast<Behavior>(found - kNames.begin());
}

// Turns one word's pieces, which are delimiters and the text between them, into words.
class Cutter {
 public:
  Cutter(Behavior behavior, std::vector<Range>& words) : behavior_(behavior), words_(words) {}

  void Add(Range piece, bool is_delimiter) {
    if (is_delimiter && behavior_ == Behavior::kRemoved) return;
    const bool joins =
        !is_first_ &&
        ((behavior_ == Behavior::kMergedWithPrevious && is_delimiter && !was_delimiter_) ||
         (behavior_ == Behavior::kMergedWithNext && !is_delimiter && was_delimiter_) ||
         (behavior_ == Behavior::kContiguous && is_delimiter == was_delimiter_));
    if (joins) {
      words_.back().end = piece.end;
    } else {
      words_.push_back(piece);
    }
    is_first_ = false;
    was_delimiter_ = is_delimiter;
  }

 private:
  const Behavior behavior_;
  std::vector<Range>& words_;
  bool is_first_ = true;
  bool was_delimiter_ = false;
};

// `find(codes, visit)` calls `visit` with each delimiter's range. `invert` makes the text between
// them the delimiters.
template <typename Find>
void Cut(Words& words, Behavior behavior, bool invert, Find find) {
  for (const Range word : std::exchange(words.ranges, {})) {
    Cutter cutter(behavior, words.ranges);
    uint32_t done = word.start;
    find(words.text.codes(word), [&](Range match) {
      if (done < word.start + match.start) cutter.Add({done, word.start + match.start}, invert);
      done = word.start + match.end;
      cutter.Add({word.start + match.start, done}, !invert);
    });
    if (done < word.end) cutter.Add({done, word.end}, invert);
  }
  std::erase_if(words.ranges, [](Range word) { return word.size() == 0; });
}

template <typename Test>
PreTokenizer AtCharacters(Behavior behavior, Test is_delimiter) {
  return [=](Words& words) {
    Cut(words, behavior, false, [&](std::u32string_view codes, auto visit) {
      for (uint32_t i = 0; i < codes.size(); ++i) {
        if (is_delimiter(codes[i])) visit(Range{i, i + 1});
      }
    });
  };
}

PreTokenizer AtPattern(const nlohmann::json& pattern, Behavior behavior, bool invert) {
  return [=, compiled = Pattern(pattern)](Words& words) {
    Cut(words, behavior, invert, [&](std::u32string_view codes, auto visit) {
      std::ranges::for_each(compiled.FindAll(codes), visit);
    });
  };
}

// Replaces each word with what `write(text, word, result)` adds to `result`.
template <typename Write>
PreTokenizer Rewriting(Write write) {
  return [write](Words& words) {
    Text result;
    result.Reserve(words.text.size() + words.ranges.size());
    for (Range& word : words.ranges) {
      const uint32_t start = result.size();
      write(words.text, word, result);
      word = {start, result.size()};
    }
    words.text = std::move(result);
  };
}

PreTokenizer InTurn(std::vector<PreTokenizer> steps) {
  return [steps = std::move(steps)](Words& words) {
    for (const PreTokenizer& step : steps) step(words);
  };
}

char32_t CharacterIn(const nlohmann::json& json, const char* key) {
  const std::u32string codes = FromUtf8(json.at(key).get<std::string>());
  if (codes.size() != 1) Reject(key, " must be one character");
  return codes[0];
}

PreTokenizer Metaspace(const nlohmann::json& json) {
  const char32_t mark = CharacterIn(json, "replacement");
  const auto scheme = JsonOr<std::string>(
      json, "prepend_scheme", JsonOr(json, "add_prefix_space", true) ? "always" : "never");
  if (scheme != "always" && scheme != "first" && scheme != "never")
    Reject("torchd has no prepend_scheme ", Quote(scheme));
  PreTokenizer marks = Rewriting([mark, always = scheme == "always", first = scheme == "first"](
                                     const Text& text, Range word, Text& result) {
    const Range origin = text.origin(word.start);
    if ((always || (first && origin.start == 0)) && text[word.start] != ' ' &&
        text[word.start] != mark)
      result.Add(mark, origin);
    for (uint32_t i = word.start; i < word.end; ++i)
      result.Add(text[i] == ' ' ? mark : text[i], text.origin(i));
  });
  if (!JsonOr(json, "split", true)) return marks;
  return InTurn({std::move(marks), AtCharacters(Behavior::kMergedWithNext,
                                                [mark](char32_t code) { return code == mark; })});
}

// Printable bytes stand for themselves, and the others for U+0100 and up, in order.
constexpr std::array<char32_t, 256> kByteCharacters = [] {
  std::array<char32_t, 256> characters{};
  for (char32_t byte = 0, next = 0x100; byte < 0x100; ++byte) {
    const bool is_printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = is_printable ? byte : next++;
  }
  return characters;
}();
static_assert(kByteCharacters[' '] == kByteLevelSpace);

PreTokenizer ByteLevel(const nlohmann::json& json) {
  std::vector<PreTokenizer> steps;
  if (JsonOr(json, "add_prefix_space", true)) {
    steps.push_back(Rewriting([](const Text& text, Range word, Text& result) {
      if (text[word.start] != ' ') result.Add(' ', text.origin(word.start));
      result.Add(text, word);
    }));
  }
  if (JsonOr(json, "use_regex", true))
    steps.push_back(AtPattern({{"Regex", kGpt2Pattern}}, Behavior::kIsolated, false));
  steps.push_back(Rewriting([](const Text& text, Range word, Text& result) {
    for (uint32_t i = word.start; i < word.end; ++i) {
      std::string bytes;
      AppendUtf8(text[i], bytes);
      for (const unsigned char byte : bytes) result.Add(kByteCharacters[byte], text.origin(i));
    }
  }));
  return InTurn(std::move(steps));
}

}  // namespace

PreTokenizer ReadPreTokenizer(const nlohmann::json& json) {
  if (json.is_null()) return InTurn({});
  const auto type = json.at("type").get<std::string>();
  PreTokenizer at_spaces = AtCharacters(Behavior::kRemoved, IsSpace);
  if (type == "WhitespaceSplit") return at_spaces;
  if (type == "Whitespace")
    return InTurn({at_spaces, AtCharacters(Behavior::kContiguous, IsWordCharacter)});
  if (type == "BertPreTokenizer")
    return InTurn({at_spaces, AtCharacters(Behavior::kIsolated, IsPunctuation)});
  if (type == "Punctuation") return AtCharacters(BehaviorOf(json), IsPunctuation);
  if (type == "Digits") {
    const bool is_each_alone = JsonOr(json, "individual_digits", false);
    return AtCharacters(is_each_alone ? Behavior::kIsolated : Behavior::kContiguous, IsNumber);
  }
  if (type == "Split")
    return AtPattern(json.at("pattern"), BehaviorOf(json), JsonOr(json, "invert", false));
  if (type == "Metaspace") return Metaspace(json);
  if (type == "ByteLevel") return ByteLevel(json);
  if (type != "Sequence") Reject("torchd has no pre_tokenizer ", Quote(type));
  std::vector<PreTokenizer> steps;
  for (const nlohmann::json& step : json.at("pretokenizers"))
    steps.push_back(ReadPreTokenizer(step));
  return InTurn(std::move(steps));
}

}  // namespace torchd::tokenizer
