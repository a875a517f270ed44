#include "core/module/aoti/size_expression.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "c10/util/generic_math.h"
#include "re2/re2.h"

#include "core/base/text.h"

namespace torchd {
namespace {

// Parsing and evaluating recurse about as deep as the text is long.
constexpr size_t kMaxSizesText = 4096;

// Beyond any real size, and small enough for a difference of two to fit.
constexpr int64_t kSaturation = int64_t{1} << 61U;

using Operator = absl::int128 (*)(absl::int128, absl::int128);

SizeExpression Combine(SizeExpression a, Operator op, SizeExpression b) {
  a.symbols.merge(b.symbols);
  return {[left = std::move(a.evaluate), op, right = std::move(b.evaluate)](const Symbols& values) {
            const absl::int128 exact = op(left(values), right(values));
            return static_cast<int64_t>(std::clamp<absl::int128>(exact, -kSaturation, kSaturation));
          },
          std::move(a.symbols)};
}

SizeExpression Number(int64_t number) {
  return {[number](const Symbols&) { return number; }};
}

absl::int128 DivideDown(absl::int128 a, absl::int128 b) {
  return b == 0 ? 0 : c10::div_floor_integer(static_cast<int64_t>(a), static_cast<int64_t>(b));
}

// Throws at the first thing that it does not know.
class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  std::vector<SizeExpression> List() {
    std::vector<SizeExpression> list;
    while (!rest_.empty()) {
      list.push_back(Sum());
      if (!rest_.empty()) Expect(",");
    }
    return list;
  }

 private:
  SizeExpression Sum() {
    SizeExpression sum = Product();
    while (rest_.starts_with('+') || rest_.starts_with('-')) {
      Take("+");  // a minus is the next product's sign
      sum = Combine(std::move(sum), [](auto a, auto b) { return a + b; }, Product());
    }
    return sum;
  }

  SizeExpression Product() {
    SizeExpression product = Atom();
    while (Take("*"))
      product = Combine(std::move(product), [](auto a, auto b) { return a * b; }, Atom());
    return product;
  }

  SizeExpression Atom() {
    if (Take("-")) return Combine(Number(0), [](auto a, auto b) { return a - b; }, Atom());
    if (int64_t number = 0; RE2::Consume(&rest_, R"((\d+)L*)", &number)) return Number(number);
    if (std::string name; RE2::Consume(&rest_, R"(([su]\d+)\b)", &name))
      return {[name](const Symbols& values) { return values.at(name); }, {name}};
    if (Take("std::max(")) return Call([](auto a, auto b) { return std::max(a, b); });
    if (Take("std::min(")) return Call([](auto a, auto b) { return std::min(a, b); });
    if (Take("c10::div_floor_integer(")) return Call(DivideDown);
    Take("static_cast<int64_t>");
    Expect("(");
    SizeExpression inner = Sum();
    Expect(")");
    return inner;
  }

  SizeExpression Call(Operator op) {
    SizeExpression first = Sum();
    Expect(",");
    SizeExpression call = Combine(std::move(first), op, Sum());
    Expect(")");
    return call;
  }

  bool Take(std::string_view token) { return absl::ConsumePrefix(&rest_, token); }

  void Expect(std::string_view token) {
    if (!Take(token)) throw std::invalid_argument("unknown syntax");
  }

  std::string_view rest_;
};

}  // namespace

absl::StatusOr<std::vector<SizeExpression>> ParseSizeExpressions(std::string_view text) {
  try {
    if (text.size() > kMaxSizesText) throw std::invalid_argument("too long");
    return Parser(absl::StrReplaceAll(text, {{" ", ""}})).List();
  } catch (const std::invalid_argument&) {
    return InvalidArgument("torchd cannot read the sizes ", Quote(text));
  }
}

}  // namespace torchd
