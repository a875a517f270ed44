#include "core/base/json.h"

#include <algorithm>

#include "core/base/text.h"

namespace torchd {
namespace {

constexpr int kMaxDepth = 128;

using TreeBuilder =
    nlohmann::detail::json_sax_dom_parser<nlohmann::json,
                                          nlohmann::detail::contiguous_bytes_input_adapter>;

// Stops the parser past kMaxDepth. The callback of json::parse could do this too, but takes
// quadratic time for a list of objects.
class ShallowTreeBuilder final : public TreeBuilder {
 public:
  using TreeBuilder::TreeBuilder;

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): sax_parse is a template.
  bool start_object(size_t size) { return Nest(1) && TreeBuilder::start_object(size); }
  bool start_array(size_t size) { return Nest(1) && TreeBuilder::start_array(size); }
  bool end_object() { return Nest(-1) && TreeBuilder::end_object(); }
  bool end_array() { return Nest(-1) && TreeBuilder::end_array(); }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  bool Nest(int change) { return (depth_ += change) <= kMaxDepth; }

  int depth_ = 0;
};

}  // namespace

absl::StatusOr<nlohmann::json> ParseJson(std::string_view text) {
  if (!IsUtf8(text)) return InvalidArgument("not valid JSON: it must be encoded as UTF-8");
  try {
    nlohmann::json json;
    if (ShallowTreeBuilder builder(json); nlohmann::json::sax_parse(text, &builder)) return json;
    return InvalidArgument("not valid JSON: it is nested too deeply");
  } catch (const std::exception& error) {
    return InvalidArgument("not valid JSON: ", CauseOf(error));
  }
}

absl::StatusOr<nlohmann::json> ParsePythonJson(std::string_view text) {
  std::string strict;
  bool is_in_string = false;
  while (!text.empty()) {
    size_t length = is_in_string && text[0] == '\\' ? 2 : 1;
    is_in_string ^= text[0] == '"';
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!is_in_string && text.starts_with(word)) length = word.size();
    }
    const std::string_view quote = !is_in_string && length > 1 ? "\"" : "";
    absl::StrAppend(&strict, quote, text.substr(0, length), quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  return ParseJson(strict);
}

std::string CauseOf(const std::exception& error) {
  std::string_view cause = error.what();
  if (cause.starts_with("[json.")) cause.remove_prefix(cause.find(' ') + 1);
  return Printable(cause.substr(0, 300));
}

absl::Status CheckUnderstood(const nlohmann::json& stored, const nlohmann::json& understood) {
  if (!stored.is_structured() || stored.type() != understood.type()) return absl::OkStatus();
  for (size_t i = 0; stored.is_array() && i < std::min(stored.size(), understood.size()); ++i)
    ABSL_RETURN_IF_ERROR(CheckUnderstood(stored[i], understood[i]));
  if (stored.is_array()) return absl::OkStatus();
  for (const auto& [key, value] : stored.items()) {
    if (!understood.contains(key)) {
      return FailedPrecondition(
          "it has the key ", Quote(key),
          ", which this torchd does not know; use the newer torchd that wrote it");
    }
    ABSL_RETURN_IF_ERROR(CheckUnderstood(value, understood[key]));
  }
  return absl::OkStatus();
}

}  // namespace torchd
