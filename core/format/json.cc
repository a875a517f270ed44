#include "core/format/json.h"

#include <stdexcept>

#include "absl/strings/str_cat.h"

#include "core/format/text.h"

namespace torchd {

absl::StatusOr<nlohmann::json> ParseJson(std::string_view text) {
  constexpr int kMaxDepth = 128;
  const auto bound = [](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
    if (depth > kMaxDepth) throw std::length_error("it is nested too deeply");
    return true;
  };
  try {
    return nlohmann::json::parse(text, bound);
  } catch (const std::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("not valid JSON: ", CauseOf(error)));
  }
}

std::string CauseOf(const std::exception& error) {
  std::string_view cause = error.what();
  if (cause.starts_with("[json.")) cause.remove_prefix(cause.find(' ') + 1);
  return Printable(cause.substr(0, 300));
}

}  // namespace torchd
