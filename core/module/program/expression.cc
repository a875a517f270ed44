#include "core/module/program/expression.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "re2/re2.h"

#include "core/base/text.h"

namespace torchd {

class Expression::Parser {
 public:
  Parser(std::string_view text, absl::FunctionRef<Variable(const Reference&)> resolve)
      : text_(text), rest_(text), copied_(text.data()), resolve_(resolve) {}

  Expression Parse() && {
    Advance();
    Conditional();
    Expect("");
    result_.text_.append(copied_, text_.data() + text_.size());
    return std::move(result_);
  }

 private:
  // Python's operators, the loosest first.
  static constexpr auto kLevels = std::to_array<std::string_view>(
      {"or", "and", "not", "== != < <= > >=", "|", "^", "&", "<< >>", "+ -", "* / // %"});
  static constexpr size_t kNegation = 2;
  static constexpr size_t kComparison = 3;
  static constexpr int kMaxDepth = 100;

  [[noreturn]] void Fail() const {
    throw std::invalid_argument(
        absl::StrCat("torchd cannot read ", Quote(token_), " in the condition ", Quote(text_)));
  }

  // Returns the token that was current.
  std::string_view Advance() {
    static const LazyRE2 pattern = {
        R"re(\s*(\d+\.?\d*(?:e[-+]?\d+)?|\w+(?:\.\w+)*|'[^'\\]*'|"[^"\\]*"|\*\*|//|<<|>>|[<>=!]=|\S|$))re"};
    const std::string_view passed = token_;
    if (!RE2::Consume(&rest_, *pattern, &token_)) Fail();
    passed_end_ = passed.data() + passed.size();
    return passed;
  }

  bool Take(std::string_view token) {
    if (token_ != token) return false;
    Advance();
    return true;
  }

  void Expect(std::string_view token) {
    if (!Take(token)) Fail();
  }

  void Apply(std::string_view name) {
    result_.steps_.emplace_back(&NumberOperationAt(*FindNumberOperation(name)));
  }

  void Nested(absl::FunctionRef<void()> parse) {
    if (++depth_ > kMaxDepth) Fail();
    parse();
    --depth_;
  }

  void Conditional() {
    auto& steps = result_.steps_;
    const auto start = std::ssize(steps);
    Binary(0);
    if (!Take("if")) return;
    const auto condition = std::ssize(steps);
    Binary(0);
    std::rotate(steps.begin() + start, steps.begin() + condition, steps.end());
    Expect("else");
    Nested([&] { Conditional(); });
    Apply("torch.sym_ite");
  }

  void Binary(size_t level) {
    if (level == kLevels.size()) return Unary();
    if (level == kNegation && Take("not")) {
      Nested([&] { Binary(level); });
      return Apply("not");
    }
    Binary(level + 1);
    const auto operators = absl::StrSplit(kLevels[level], ' ');
    while (level != kNegation && std::count(operators.begin(), operators.end(), token_) > 0) {
      const std::string_view name = Advance();
      Binary(level + 1);
      Apply(name);
      if (level == kComparison) break;  // a chain means something else, and so is refused
    }
  }

  void Unary() {
    if (Take("-")) {
      Nested([&] { Unary(); });
      return Apply("_operator.neg");
    }
    Nested([&] { Atom(); });
    if (!Take("**")) return;
    Nested([&] { Unary(); });
    Apply("**");
  }

  void Atom() {
    if (Take("(")) {
      Conditional();
      Expect(")");
    } else if (token_ == "L" || token_ == "Symbol") {
      AddReference();
    } else if (const std::optional<c10::Scalar> constant = ConstantIn(token_)) {
      result_.steps_.emplace_back(*constant);
      Advance();
    } else {
      Call();
    }
  }

  static std::optional<c10::Scalar> ConstantIn(std::string_view token) {
    if (token == "True" || token == "False") return token == "True";
    if (token == "math.inf") return HUGE_VAL;
    if (token.empty() || !absl::ascii_isdigit(token[0])) return std::nullopt;
    if (int64_t whole = 0; absl::SimpleAtoi(token, &whole)) return whole;
    if (double real = 0; absl::SimpleAtod(token, &real)) return real;
    return std::nullopt;
  }

  // An operation on two numbers takes any more, as max() and SymPy's Add do.
  void Call() {
    const std::optional<size_t> index = FindNumberOperation(token_);
    if (!index || !absl::ascii_isalpha(token_[0])) Fail();
    const NumberOperation& operation = NumberOperationAt(*index);
    Advance();
    Expect("(");
    Conditional();
    for (size_t i = 1; i < operation.arity; ++i) {
      Expect(",");
      Conditional();
    }
    result_.steps_.emplace_back(&operation);
    while (operation.arity == 2 && Take(",")) {
      Conditional();
      result_.steps_.emplace_back(&operation);
    }
    Expect(")");
  }

  std::string Key() {
    const bool is_quoted = token_.size() > 1 && (token_[0] == '\'' || token_[0] == '"');
    const std::string_view key = Advance();
    return std::string(is_quoted ? key.substr(1, key.size() - 2) : key);
  }

  void AddReference() {
    result_.text_.append(copied_, static_cast<size_t>(token_.data() - copied_));
    Reference reference{.is_symbol = Advance() == "Symbol"};
    if (reference.is_symbol) {
      Expect("(");
      reference.path = {Key()};
      while (!Take(")")) {
        if (Advance().empty()) Fail();
      }
    }
    while (!reference.is_symbol && !reference.dimension) {
      if (Take("[")) {
        reference.path.push_back(Key());
        Expect("]");
      } else if (Take(".")) {
        AddAttributes(reference);
      } else {
        break;
      }
    }
    const Variable variable = resolve_(reference);
    result_.steps_.emplace_back(variable.index);
    result_.variables_.insert(variable.index);
    result_.text_ += variable.name;
    copied_ = passed_end_;
  }

  // Fields of a dataclass, or size()[N], or both.
  void AddAttributes(Reference& reference) {
    for (const std::string_view name : absl::StrSplit(Advance(), '.'))
      reference.path.emplace_back(name);
    if (token_ != "(") return;
    if (reference.path.back() != "size") Fail();
    reference.path.pop_back();
    for (const char* token : {"(", ")", "["}) Expect(token);
    if (!absl::SimpleAtoi(Advance(), &reference.dimension.emplace())) Fail();
    Expect("]");
  }

  const std::string_view text_;
  std::string_view rest_;
  std::string_view token_;
  const char* passed_end_ = nullptr;  // of the token before `token_`
  const char* copied_;                // how much of the text is in the result's
  const absl::FunctionRef<Variable(const Reference&)> resolve_;
  int depth_ = 0;
  Expression result_;
};

Expression Expression::Parse(std::string_view text,
                             absl::FunctionRef<Variable(const Reference&)> resolve) {
  return Parser(text, resolve).Parse();
}

c10::Scalar Expression::Evaluate(std::span<const c10::Scalar> values) const {
  absl::InlinedVector<c10::Scalar, 8> stack;
  for (const auto& step : steps_) {
    if (const auto* constant = std::get_if<c10::Scalar>(&step)) {
      stack.push_back(*constant);
    } else if (const auto* variable = std::get_if<size_t>(&step)) {
      stack.push_back(values[*variable]);
    } else {
      const NumberOperation& operation = *std::get<const NumberOperation*>(step);
      NumberOperands operands;
      for (size_t i = operation.arity; i-- > 0; stack.pop_back()) operands[i] = stack.back();
      stack.push_back(operation.apply(operands));
    }
  }
  return stack.back();
}

}  // namespace torchd
