#include "server/api/open_inference/outline.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

#include "core/base/json.h"

namespace torchd {
namespace {

// "data" is nested in the request, its list of inputs, and one input.
constexpr size_t kDepthOfData = 3;
constexpr size_t kBlock = 64;

// The index of the quote that closes the string opened at `quote`, or the end of the text.
size_t EndOfString(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at, text.size());
}

// Skips whole blocks that have no quote, bracket or brace, and counts their commas. Returns the
// index of the first other block.
size_t SkipNumbers(std::string_view text, size_t at, size_t& commas) {
  for (; text.size() - at > kBlock; at += kBlock) {
    uint8_t nearest = UINT8_MAX;
    uint8_t found = 0;
    // Comparisons would become branches, and the loop would not be vectorised.
    for (size_t i = 0; i < kBlock; ++i) {
      const char letter = text[at + i];
      const auto from = [&](char mark) { return static_cast<uint8_t>(letter ^ mark); };
      nearest = std::min(nearest, from('"'));
      nearest = std::min(nearest, std::min(from('['), from(']')));
      nearest = std::min(nearest, std::min(from('{'), from('}')));
      found += letter == ',' ? 1 : 0;
    }
    if (nearest == 0) break;
    commas += found;
  }
  return at;
}

}  // namespace

absl::StatusOr<RequestOutline> OutlineOf(std::string_view text) {
  RequestOutline outline;
  std::string rest;  // the text without the data
  size_t copied = 0;
  size_t values = 0;
  size_t data_start = 0;  // 0 outside a "data" list
  std::string_view last_string;
  for (size_t at = 0, depth = 0; at < text.size() && values <= kMaxTreeValues; ++at) {
    if (data_start != 0 && at % kBlock == 0) at = SkipNumbers(text, at, outline.data.back().values);
    const char letter = text[at];
    if (letter == '"') {
      const size_t end = EndOfString(text, at);
      last_string = text.substr(at + 1, end - at - 1);
      at = end;
    } else if (letter == ',' || letter == '[' || letter == '{') {
      ++(data_start == 0 ? values : outline.data.back().values);
      if (letter == '[' && depth == kDepthOfData && last_string == "data") {
        data_start = at;
        outline.data.emplace_back();
      }
      depth += letter != ',' ? 1 : 0;
      last_string = {};
    } else if ((letter == ']' || letter == '}') && --depth == kDepthOfData && data_start != 0) {
      outline.data.back().text = text.substr(data_start, at + 1 - data_start);
      absl::StrAppend(&rest, text.substr(copied, data_start - copied), R"({"apart":)",
                      outline.data.size() - 1, "}");
      copied = at + 1;
      data_start = 0;
    }
  }
  if (values > kMaxTreeValues) {
    return InvalidArgument("the JSON has more than ", kMaxTreeValues,
                           " values beside its inputs' 'data'");
  }
  if (data_start != 0) return InvalidArgument("not valid JSON: a list of 'data' has no end");
  rest += text.substr(copied);
  ABSL_ASSIGN_OR_RETURN(outline.json, ParseJson(rest));
  return outline;
}

}  // namespace torchd
