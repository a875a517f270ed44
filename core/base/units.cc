#include "core/base/units.h"

#include <array>
#include <cmath>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace torchd {
namespace {

constexpr std::string_view kNumberLetters = "0123456789.";

std::string Squeezed(std::string_view text) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(text), {{" ", ""}, {"µ", "u"}, {"μ", "u"}});
}

bool TakeQuantity(std::string_view& text, double& number, std::string_view& unit) {
  const std::string_view digits = text.substr(0, text.find_first_not_of(kNumberLetters));
  text.remove_prefix(digits.size());
  unit = text.substr(0, text.find_first_of(kNumberLetters));
  text.remove_prefix(unit.size());
  return absl::SimpleAtod(digits, &number);
}

std::optional<absl::Duration> TimeUnit(std::string_view unit) {
  struct Unit {
    std::array<std::string_view, 3> names;
    absl::Duration length;
  };
  static constexpr std::array<Unit, 7> kUnits = {{
      {{"ns", "nsec", "nanosecond"}, absl::Nanoseconds(1)},
      {{"us", "usec", "microsecond"}, absl::Microseconds(1)},
      {{"ms", "msec", "millisecond"}, absl::Milliseconds(1)},
      {{"s", "sec", "second"}, absl::Seconds(1)},
      {{"m", "min", "minute"}, absl::Minutes(1)},
      {{"h", "hr", "hour"}, absl::Hours(1)},
      {{"d", "day", "day"}, absl::Hours(24)},
  }};
  if (unit.size() > 2) unit = absl::StripSuffix(unit, "s");
  for (const auto& [names, length] : kUnits) {
    if (unit == names[0] || unit == names[1] || unit == names[2]) return length;
  }
  return std::nullopt;
}

}  // namespace

std::optional<uint64_t> ParseSize(std::string_view text) {
  const std::string squeezed = Squeezed(text);
  std::string_view rest = squeezed;
  double number = 0;
  std::string_view unit;
  if (!TakeQuantity(rest, number, unit) || !rest.empty()) return std::nullopt;
  unit = absl::StripSuffix(unit, "b");
  if (unit.empty() && number != std::floor(number)) return std::nullopt;
  if (!unit.empty()) {
    const double base = absl::ConsumeSuffix(&unit, "i") ? 1024 : 1000;
    const size_t power = std::string_view("kmgt").find(unit);
    if (unit.size() != 1 || power == std::string_view::npos) return std::nullopt;
    number *= std::pow(base, power + 1);
  }
  if (number >= 0x1p63) return std::nullopt;
  return static_cast<uint64_t>(std::round(number));
}

std::optional<absl::Duration> ParseTime(std::string_view text) {
  const std::string squeezed = Squeezed(text);
  std::string_view rest = squeezed;
  const int sign = absl::ConsumePrefix(&rest, "-") ? -1 : 1;
  if (rest == "0") return absl::ZeroDuration();
  if (rest == "inf") return sign * absl::InfiniteDuration();
  absl::Duration total;
  do {
    double number = 0;
    std::string_view name;
    if (!TakeQuantity(rest, number, name)) return std::nullopt;
    const std::optional<absl::Duration> unit = TimeUnit(name);
    if (!unit) return std::nullopt;
    total += number * *unit;
  } while (!rest.empty());
  return sign * total;
}

}  // namespace torchd
