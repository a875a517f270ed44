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
    EXPECT_THAT(ParseSizeExpressions(text).status(), IsInvalid(text));
  EXPECT_THAT(ParseSizeExpressions(std::string(1'000'000, '(')).status(), IsInvalid("cannot read"));
}

TEST(SizeExpressionTest, DoesNotWrapAround) {
  const SizeExpression square = ParseSizeExpressions("s0*s0").value()[0];
  EXPECT_GT(square.evaluate({{"s0", int64_t{1} << 32U}}), int64_t{1} << 60U);
}

}  // namespace
}  // namespace torchd::test
