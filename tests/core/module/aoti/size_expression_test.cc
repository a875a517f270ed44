#include "core/module/aoti/size_expression.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

TEST(SizeExpressionTest, EvaluatesWhatInductorWrites) {
  const auto list = ParseSizeExpressions(
      "16L, (-1L) + 2L*s0*s12, s0 - s12 - 1L, 3L*(1L + s0), "
      "std::max(static_cast<int64_t>(1L), c10::div_floor_integer(static_cast<int64_t>(s12), "
      "2L)), ");
  std::vector<int64_t> values;
  for (const SizeExpression& expression : list.value())
    values.push_back(expression.evaluate({{"s0", 5}, {"s12", 7}}));
  EXPECT_THAT(values, testing::ElementsAre(16, 69, -3, 18, 3));
  EXPECT_THAT(list.value()[1].symbols, testing::ElementsAre("s0", "s12"));
}

TEST(SizeExpressionTest, RefusesWhatItDoesNotKnow) {
  for (const char* text : {"s0 % 2L", "f(s0)", "(s0", "s0 +", "1.5"})
    EXPECT_THAT(ParseSizeExpressions(text), IsInvalid(text));
}

}  // namespace
}  // namespace torchd::test
