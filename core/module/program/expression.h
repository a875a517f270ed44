// The Python expressions in a program: its guards, and its inputs' sizes in SymPy's notation.
// Internal to core/module/program.
#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/module/program/numbers.h"

namespace torchd {

// Immutable.
class Expression {
 public:
  // What an expression refers to. L['a'][0].size()[1] is {{"a", "0"}, 1}, and Symbol('s3') is
  // {{"s3"}, nullopt, true}.
  struct Reference {
    std::vector<std::string> path;
    std::optional<size_t> dimension;
    bool is_symbol = false;
  };
  struct Variable {
    size_t index;
    std::string name;  // for people
  };

  // Throws at anything that it does not know. `resolve` may throw too.
  static Expression Parse(std::string_view text,
                          absl::FunctionRef<Variable(const Reference&)> resolve);

  // `values` are the variables', by index. May throw.
  c10::Scalar Evaluate(std::span<const c10::Scalar> values) const;

  const std::set<size_t>& variables() const { return variables_; }
  // The text that was parsed, with the variables' names in place of references.
  const std::string& text() const { return text_; }

 private:
  class Parser;

  // In postfix order. A step is a constant, a variable's index or an operation.
  std::vector<std::variant<c10::Scalar, size_t, const NumberOperation*>> steps_;
  std::set<size_t> variables_;
  std::string text_;
};

}  // namespace torchd
