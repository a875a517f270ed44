#include "core/module/program/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

#include "absl/strings/str_split.h"
#include "c10/util/generic_math.h"

#include "core/tensor/operator_checks.h"

namespace torchd {
namespace {

using c10::Scalar;

bool HasFloat(const NumberOperands& x) { return x[0].isFloatingPoint() || x[1].isFloatingPoint(); }

void RequireFits(bool fits) {
  if (!fits) throw std::invalid_argument("a number does not fit in 64 bits");
}

Scalar Whole(double value) {
  RequireFits(std::abs(value) < 0x1p63);
  return static_cast<int64_t>(value);
}

// Rounds a float to an int with `Round`. An int stays exact.
template <double (*Round)(double)>
Scalar Rounded(const NumberOperands& x) {
  return x[0].isFloatingPoint() ? Whole(Round(x[0].toDouble())) : Scalar(x[0].toLong());
}

template <double (*Function)(double)>
Scalar Real(const NumberOperands& x) {
  const double result = Function(x[0].toDouble());
  if (std::isnan(result)) throw std::invalid_argument("math domain error");
  return result;
}

// For addition, subtraction and multiplication.
template <typename Operator>
Scalar Exact(const NumberOperands& x) {
  if (HasFloat(x)) return Operator()(x[0].toDouble(), x[1].toDouble());
  const __int128 result = Operator()(__int128{x[0].toLong()}, __int128{x[1].toLong()});
  RequireFits(result == static_cast<int64_t>(result));
  return static_cast<int64_t>(result);
}

template <typename Operator>
Scalar Compared(const NumberOperands& x) {
  return HasFloat(x) ? Operator()(x[0].toDouble(), x[1].toDouble())
                     : Operator()(x[0].toLong(), x[1].toLong());
}

template <typename Operator>
Scalar Bitwise(const NumberOperands& x) {
  const int64_t result = Operator()(x[0].toLong(), x[1].toLong());
  return x[0].isBoolean() && x[1].isBoolean() ? Scalar(result != 0) : Scalar(result);
}

// As torch.sym_max and torch.sym_min, which give a float if either operand is one.
template <typename Operator>
Scalar Extreme(const NumberOperands& x) {
  const Scalar& chosen = x[Compared<Operator>(x).toBool() ? 0 : 1];
  return HasFloat(x) ? Scalar(chosen.toDouble()) : chosen;
}

Scalar TrueDivide(const NumberOperands& x) {
  if (!x[1].toBool()) throw std::invalid_argument("ZeroDivisionError");
  return x[0].toDouble() / x[1].toDouble();
}

Scalar DivideAndFloor(const NumberOperands& x) {
  CheckDivision(HasFloat(x) ? 0 : x[0].toLong(), HasFloat(x) ? x[1].toBool() : x[1].toLong());
  return HasFloat(x) ? Scalar(c10::div_floor_floating(x[0].toDouble(), x[1].toDouble()))
                     : Scalar(c10::div_floor_integer(x[0].toLong(), x[1].toLong()));
}

Scalar Modulo(const NumberOperands& x) {
  return Exact<std::minus<>>({x[0], Exact<std::multiplies<>>({DivideAndFloor(x), x[1]})});
}

Scalar Power(const NumberOperands& x) {
  if (HasFloat(x) || x[1].toLong() < 0) return std::pow(x[0].toDouble(), x[1].toDouble());
  Scalar result = 1;
  Scalar factor = x[0];
  for (int64_t rest = x[1].toLong(); rest > 0; rest /= 2) {
    if (rest % 2 == 1) result = Exact<std::multiplies<>>({result, factor});
    if (rest > 1) factor = Exact<std::multiplies<>>({factor, factor});
  }
  return result;
}

Scalar Negated(const NumberOperands& x) { return Exact<std::minus<>>({0, x[0]}); }

// clang-format off
constexpr auto kNumberOperations = std::to_array<NumberOperation>({
    {"+ _operator.add Add", 2, Exact<std::plus<>>},
    {"- _operator.sub", 2, Exact<std::minus<>>},
    {"* _operator.mul Mul", 2, Exact<std::multiplies<>>},
    {"/ _operator.truediv", 2, TrueDivide},
    {"// _operator.floordiv FloorDiv CleanDiv", 2, DivideAndFloor},
    {"% _operator.mod Mod PythonMod", 2, Modulo},
    {"** _operator.pow Pow PowByNatural", 2, Power},
    {"== _operator.eq", 2, Compared<std::equal_to<>>},
    {"!= _operator.ne", 2, Compared<std::not_equal_to<>>},
    {"< _operator.lt", 2, Compared<std::less<>>},
    {"<= _operator.le", 2, Compared<std::less_equal<>>},
    {"> _operator.gt", 2, Compared<std::greater<>>},
    {">= _operator.ge", 2, Compared<std::greater_equal<>>},
    {"& _operator.and_", 2, Bitwise<std::bit_and<>>},
    {"| _operator.or_", 2, Bitwise<std::bit_or<>>},
    {"^ _operator.xor", 2, Bitwise<std::bit_xor<>>},
    {"<< _operator.lshift", 2, [](auto& x) { return Exact<std::multiplies<>>({x[0], Power({2, x[1]})}); }},
    {">> _operator.rshift", 2, [](auto& x) { return DivideAndFloor({x[0], Power({2, x[1]})}); }},
    {"and", 2, [](auto& x) { return x[x[0].toBool() ? 1 : 0]; }},
    {"or", 2, [](auto& x) { return x[x[0].toBool() ? 0 : 1]; }},
    {"max torch.sym_max Max", 2, Extreme<std::greater<>>},
    {"min torch.sym_min Min", 2, Extreme<std::less<>>},
    {"torch.sym_ite", 3, [](auto& x) { return x[x[0].toBool() ? 1 : 2]; }},
    {"not torch.sym_not", 1, [](auto& x) { return Scalar(!x[0].toBool()); }},
    {"_operator.neg", 1, Negated},
    {"_operator.pos Integer", 1, [](auto& x) { return x[0]; }},
    {"abs", 1, [](auto& x) { return x[0].toDouble() < 0 ? Negated(x) : x[0]; }},
    {"float torch.sym_float", 1, [](auto& x) { return Scalar(x[0].toDouble()); }},
    {"int math.trunc torch.sym_int", 1, Rounded<std::trunc>},
    {"math.floor", 1, Rounded<std::floor>},
    {"math.ceil", 1, Rounded<std::ceil>},
    {"round", 1, Rounded<std::nearbyint>},
    {"math.sqrt torch.sym_sqrt torch._sym_sqrt", 1, Real<std::sqrt>},
    {"math.log2", 1, Real<std::log2>},
});
// clang-format on

}  // namespace

std::optional<size_t> FindNumberOperation(std::string_view name) {
  for (size_t i = 0; i < kNumberOperations.size(); ++i) {
    for (const std::string_view known : absl::StrSplit(kNumberOperations[i].names, ' ')) {
      if (known == name) return i;
    }
  }
  return std::nullopt;
}

const NumberOperation& NumberOperationAt(size_t index) { return kNumberOperations.at(index); }

}  // namespace torchd
