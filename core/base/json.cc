#include "core/base/json.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {
namespace {

constexpr int kMaxDepth = 128;

// The parser's own callback would make it quadratic in the length of a list.
bool IsTooDeep(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxDepth; ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      if (text[i] == '\\') ++i;
    } else if (text[i] == '[' || text[i] == '{') {
      ++depth;
    } else if (text[i] == ']' || text[i] == '}') {
      --depth;
    }
  }
  return depth > kMaxDepth;
}

}  // namespace

absl::StatusOr<nlohmann::json> ParseJson(std::string_view text) {
  if (IsTooDeep(text)) return absl::InvalidArgumentError("not valid JSON: it is nested too deeply");
  try {
    return nlohmann::json::parse(text);
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("not valid JSON: ", CauseOf(error)));
  }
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
      return absl::FailedPreconditionError(
          absl::StrCat("it has the key ", Quote(key),
                       ", which this torchd does not know; use the newer torchd that wrote it"));
    }
    ABSL_RETURN_IF_ERROR(CheckUnderstood(value, understood[key]));
  }
  return absl::OkStatus();
}

}  // namespace torchd
