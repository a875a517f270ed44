#include "core/processing/tokenizer/pattern.h"

// Oniguruma's own name for a byte clashes with ICU's for a UTF-16 unit.
#define ONIG_ESCAPE_UCHAR_COLLISION
#include <oniguruma.h>

#include <array>

#include "absl/synchronization/mutex.h"

#include "core/base/text.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd::tokenizer {
namespace {

// A search may backtrack this often for each character, so that no pattern takes more than linear
// time on a long text.
constexpr uint64_t kRetriesPerCharacter = 64;
constexpr uint64_t kFreeRetries = 100'000;

const OnigUChar* PlaceIn(std::u32string_view text, size_t index) {
  return reinterpret_cast<const OnigUChar*>(text.data() + index);
}

std::string WordsFor(int error, OnigErrorInfo* details = nullptr) {
  std::array<OnigUChar, ONIG_MAX_ERROR_MESSAGE_LEN> message{};
  const int size = onig_error_code_to_str(message.data(), error, details);
  return Printable(std::string(message.begin(), message.begin() + size));
}

std::shared_ptr<OnigRegexType> Compile(const std::string& source) {
  static absl::Mutex mutex(absl::kConstInit);  // compiling fills in shared tables
  const absl::MutexLock lock(mutex);
  OnigEncoding encoding = ONIG_ENCODING_UTF32_LE;
  onig_initialize(&encoding, 1);
  const std::u32string codes = FromUtf8(source);
  OnigRegex regex = nullptr;
  OnigErrorInfo details{};
  const int result = onig_new(&regex, PlaceIn(codes, 0), PlaceIn(codes, codes.size()),
                              ONIG_OPTION_NONE, encoding, ONIG_SYNTAX_RUBY, &details);
  if (result != ONIG_NORMAL)
    Reject("the pattern ", Quote(source), ": ", WordsFor(result, &details));
  return {regex, onig_free};
}

}  // namespace

Pattern::Pattern(const nlohmann::json& json) {
  if (json.contains("Regex")) {
    regex_ = Compile(json["Regex"].get<std::string>());
  } else {
    literal_ = FromUtf8(json.at("String").get<std::string>());
    if (literal_.empty()) Reject("a pattern is empty");
  }
}

std::vector<Range> Pattern::FindAll(std::u32string_view text) const {
  std::vector<Range> matches;
  if (regex_ == nullptr) {
    for (size_t at = 0; (at = text.find(literal_, at)) != std::u32string_view::npos;) {
      matches.push_back({static_cast<uint32_t>(at), static_cast<uint32_t>(at + literal_.size())});
      at += literal_.size();
    }
    return matches;
  }
  const std::shared_ptr<OnigRegion> region(onig_region_new(),
                                           [](OnigRegion* unused) { onig_region_free(unused, 1); });
  const std::shared_ptr<OnigMatchParam> limits(onig_new_match_param(), onig_free_match_param);
  onig_set_retry_limit_in_match_of_match_param(limits.get(), 0);
  onig_set_retry_limit_in_search_of_match_param(
      limits.get(), kFreeRetries + (kRetriesPerCharacter * text.size()));
  const OnigUChar* const end = PlaceIn(text, text.size());
  for (size_t from = 0; from <= text.size();) {
    const int result =
        onig_search_with_param(regex_.get(), PlaceIn(text, 0), end, PlaceIn(text, from), end,
                               region.get(), ONIG_OPTION_NONE, limits.get());
    if (result == ONIG_MISMATCH) break;
    if (result < 0) Reject("the tokenizer's pattern gave up on it: ", WordsFor(result));
    const Range match{static_cast<uint32_t>(region->beg[0] / sizeof(char32_t)),
                      static_cast<uint32_t>(region->end[0] / sizeof(char32_t))};
    const bool repeats = match.size() == 0 && !matches.empty() && matches.back().end == match.end;
    if (!repeats) matches.push_back(match);
    from = repeats ? from + 1 : match.end;
  }
  return matches;
}

}  // namespace torchd::tokenizer
