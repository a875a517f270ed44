#include "core/version/positions.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {
namespace {

bool HoldsScalars(const ValueSpec& spec) {
  return spec.type != ValueType::kTensor && spec.type != ValueType::kAny;
}

// If all the values are members of one list or dict, its pattern; or else null.
const ValueSpec* LoneContainer(const std::vector<ValueSpec>& specs) {
  if (specs.empty() || specs[0].name.find('*') != specs[0].name.size() - 1) return nullptr;
  const bool has_all = std::ranges::all_of(
      specs, [&](const ValueSpec& spec) { return MatchesPattern(specs[0].name, spec.name); });
  return has_all ? specs.data() : nullptr;
}

}  // namespace

std::optional<size_t> PositionIn(std::string_view name) {
  const size_t mark = name.find("__");
  if (mark == std::string_view::npos) return std::nullopt;
  const std::string_view digits = name.substr(mark + 2);
  size_t position = 0;
  if (!std::ranges::all_of(digits, absl::ascii_isdigit) || !absl::SimpleAtoi(digits, &position))
    return std::nullopt;
  return position;
}

std::string NameAt(const std::vector<ValueSpec>& specs, size_t position) {
  if (const ValueSpec* lone = LoneContainer(specs); lone != nullptr && !HoldsScalars(*lone))
    return lone->is_in_list ? MemberOf(lone->name, absl::StrCat(position)) : "";
  for (auto spec = specs.begin(); spec != specs.end(); ++spec) {
    // Skip a container's members, which examples have added after the container's pattern.
    const bool is_member = std::any_of(specs.begin(), spec, [&](const ValueSpec& earlier) {
      return MatchesPattern(earlier.name, spec->name);
    });
    if (!is_member && position-- == 0) return spec->name;
  }
  return "";
}

const ValueSpec* LoneDict(const std::vector<ValueSpec>& specs) {
  const ValueSpec* lone = LoneContainer(specs);
  return lone != nullptr && !lone->is_in_list && !HoldsScalars(*lone) ? lone : nullptr;
}

const ValueSpec* FindScalarList(const std::vector<ValueSpec>& specs, std::string_view name) {
  for (const ValueSpec& spec : specs) {
    if (spec.is_in_list && HoldsScalars(spec) && spec.name.find('*') == name.size() + 1 &&
        spec.name.size() == name.size() + 2 && spec.name.starts_with(name))
      return &spec;
  }
  return nullptr;
}

}  // namespace torchd
