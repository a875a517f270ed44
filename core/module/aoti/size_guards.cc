#include "core/module/aoti/size_guards.h"

#include <algorithm>
#include <map>
#include <stdexcept>

#include "absl/base/no_destructor.h"
#include "c10/util/generic_math.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/tensor/operator_checks.h"

namespace torchd {
namespace {

using Operation = int64_t (*)(int64_t, int64_t);

int64_t Checked(bool overflows, const int64_t& result) {
  if (overflows) throw std::invalid_argument("the sizes are too large for the package");
  return result;
}

int64_t FloorDivide(int64_t a, int64_t b) {
  CheckDivision(a, b);
  return c10::div_floor_integer(a, b);
}

// Operations are left-associative, and take any number of operands. Booleans are 1 or 0.
const std::map<std::string, Operation>& Operations() {
  using N = int64_t;
  static const absl::NoDestructor<std::map<std::string, Operation>> operations({
      {"+", [](N a, N b) { return Checked(__builtin_add_overflow(a, b, &a), a); }},
      {"*", [](N a, N b) { return Checked(__builtin_mul_overflow(a, b, &a), a); }},
      {"//", FloorDivide},
      {"%", [](N a, N b) { return a - (FloorDivide(a, b) * b); }},
      {"min", [](N a, N b) { return std::min(a, b); }},
      {"max", [](N a, N b) { return std::max(a, b); }},
      {"==", [](N a, N b) -> N { return a == b; }},
      {"!=", [](N a, N b) -> N { return a != b; }},
      {"<", [](N a, N b) -> N { return a < b; }},
      {"<=", [](N a, N b) -> N { return a <= b; }},
      {"and", [](N a, N b) -> N { return a != 0 && b != 0; }},
      {"or", [](N a, N b) -> N { return a != 0 || b != 0; }},
  });
  return *operations;
}

int64_t Evaluate(const nlohmann::json& term, const Values& inputs) {
  if (term.is_number_integer()) return term.get<int64_t>();
  const auto& name = term.at(0).get_ref<const std::string&>();
  if (name == "size") {
    const auto input = std::ranges::find(inputs, term.at(1).get<std::string>(), &NamedValue::name);
    if (input == inputs.end() || input->tensor() == nullptr)
      throw std::invalid_argument("the package has a guard on an input that it does not take");
    return input->tensor()->size(term.at(2).get<int64_t>());
  }
  const Operation operation = Operations().at(name);
  int64_t value = Evaluate(term.at(1), inputs);
  for (size_t i = 2; i < term.size(); ++i) value = operation(value, Evaluate(term[i], inputs));
  return value;
}

bool IsWellFormed(const nlohmann::json& term) {
  if (!term.is_array() || term.size() < 3 || !term[0].is_string()) return term.is_number_integer();
  if (term[0] == "size") return term[1].is_string() && term[2].is_number_unsigned();
  return Operations().contains(term[0].get<std::string>()) &&
         std::all_of(term.begin() + 1, term.end(), IsWellFormed);
}

}  // namespace

absl::StatusOr<SizeGuards> SizeGuards::Parse(std::string_view json) {
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json list, ParseJson(json));
  SizeGuards parsed;
  for (const nlohmann::json& guard : list) {
    if (!guard.is_object() || !guard.value("text", nlohmann::json()).is_string() ||
        !IsWellFormed(guard.value("test", nlohmann::json()))) {
      return InvalidArgument(
          "torchd cannot read the guards on the package's sizes; export it with the Python client "
          "of this torchd's release");
    }
    parsed.guards_.emplace_back().text = guard["text"];
    parsed.guards_.back().test = guard["test"];
  }
  return parsed;
}

std::vector<std::array<SizeGuards::Size, 2>> SizeGuards::EqualSizes() const {
  const auto is_size = [](const nlohmann::json& term) {
    return term.is_array() && term[0] == "size";
  };
  std::vector<std::array<Size, 2>> pairs;
  for (const auto& [text, test] : guards_) {
    if (test.is_array() && test[0] == "==" && is_size(test[1]) && is_size(test[2]))
      pairs.push_back({Size{test[1][1], test[1][2]}, Size{test[2][1], test[2][2]}});
  }
  return pairs;
}

absl::Status SizeGuards::Check(const Values& inputs) const {
  for (const Guard& guard : guards_) {
    if (Evaluate(guard.test, inputs) != 0) continue;
    return InvalidArgument("the package was compiled for sizes where ", Printable(guard.text));
  }
  return absl::OkStatus();
}

}  // namespace torchd
