#include "core/base/text.h"

#include <vector>

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

TEST(TextTest, PrintableKeepsTextAndEscapesControlsAndStrayBytes) {
  EXPECT_EQ(Printable("naïve 模型 🙂"), "naïve 模型 🙂");
  EXPECT_EQ(Printable("a\nb\x1b[0m"), "a\\nb\\x1b[0m");
  EXPECT_EQ(Printable("\xc2\x9b"), "\\xc2\\x9b");           // a C1 control
  EXPECT_EQ(Printable("\xc0\xaf"), "\\xc0\\xaf");           // overlong
  EXPECT_EQ(Printable("\xed\xa0\x80"), "\\xed\\xa0\\x80");  // a surrogate
  EXPECT_EQ(Printable("\xe6\xa8"), "\\xe6\\xa8");           // cut short
  const std::string right_to_left = {'\xe2', '\x80', '\xae'};
  EXPECT_EQ(Printable(right_to_left), "\\xe2\\x80\\xae");
}

TEST(TextTest, SuggestsOnlyNamesThatAreNear) {
  const std::vector<std::string> names = {"input_ids", "attention_mask", "x"};
  EXPECT_EQ(DidYouMean("Input_Id", names), " (did you mean 'input_ids'?)");
  EXPECT_EQ(DidYouMean("pixels", names), "");
}

TEST(TextTest, ARuleCarriesOverWhatEachStarMatches) {
  EXPECT_EQ(Rewrite("h.*.attn.*", "layer.*.attention.*", "h.10.attn.q.w"),
            "layer.10.attention.q.w");
  EXPECT_EQ(Rewrite("*.g", "*.weight", "a.g.g"), "a.g.weight");
  EXPECT_EQ(Rewrite("a", "b", "a"), "b");
  EXPECT_EQ(Rewrite("a.*", "b.*", "c.a.w"), std::nullopt);
}

TEST(TextTest, NaturalOrderReadsNumbersOfAnySize) {
  const std::vector<std::string> names = {
      "",    "e1-s99", "e2-s007", "e2-s7", "e2-s9", "e2-s10", "e2-s99999999999999999999",
      "e10", "final"};
  for (size_t i = 0; i < names.size(); ++i) {
    for (size_t j = 0; j < names.size(); ++j)
      EXPECT_EQ(NaturalLess(names[i], names[j]), i < j) << names[i] << " " << names[j];
  }
}

TEST(TextTest, AStarMatchesAnyRunOfCharacters) {
  EXPECT_TRUE(MatchesPattern("*.cache.*", "layer.0.cache.cos"));
  EXPECT_TRUE(MatchesPattern("a*", "a"));
  EXPECT_FALSE(MatchesPattern("ab*bc", "abc"));
  EXPECT_FALSE(MatchesPattern("a", "ab"));
}

}  // namespace
}  // namespace torchd::test
