// Round trips. tests/e2e/test_formats.py has Python check the files.
#include "core/checkpoint/tree.h"

#include <cmath>

#include "ATen/ops/arange.h"
#include "ATen/ops/ones.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using Dict = Tree::Dict;
using List = Tree::List;

const at::Tensor& TensorIn(const Tree* tree) { return std::get<at::Tensor>(tree->value); }

Tree RoundTrip(const Tree& tree) {
  return LoadTreeFromBytes(SaveTreeToBytes(tree).value()).value().tree;
}

TEST(TreeTest, ALoneTensorGoesThroughAFileWithItsMetadata) {
  const TempFolder folder;
  const at::Tensor tensor = at::arange(6.0).view({2, 3}).t().detach().requires_grad_();
  ASSERT_THAT(SaveTree({tensor}, folder.path() / "t", {{"step", "é\n"}}), IsOk());
  const LoadedTree loaded = LoadTree(folder.path() / "t").value();
  EXPECT_TRUE(TensorIn(&loaded.tree).equal(tensor));
  EXPECT_TRUE(TensorIn(&loaded.tree).requires_grad());
  EXPECT_EQ(loaded.metadata, (Metadata{{"step", "é\n"}}));
}

TEST(TreeTest, ScalarsKeepTheirTypesAndDictsTheirOrder) {
  const Tree tree = RoundTrip(
      {Dict{{"z", {List{{INT64_MIN}, {1.0}, {-HUGE_VAL}, {std::nan("")}, {true}, {"é\"\n"}, {}}}},
            {"tensor", {Dict{}}},
            {"", {List{}}}}});
  const Dict& dict = *tree.As<Dict>();
  ASSERT_EQ(dict.size(), 3U);
  EXPECT_EQ(dict[0].key + "," + dict[1].key + "," + dict[2].key, "z,tensor,");
  EXPECT_TRUE(std::get<Dict>(dict[1].value.value).empty());
  EXPECT_TRUE(std::get<List>(dict[2].value.value).empty());
  const List& list = std::get<List>(dict[0].value.value);
  EXPECT_EQ(std::get<int64_t>(list.at(0).value), INT64_MIN);
  EXPECT_EQ(std::get<double>(list.at(1).value), 1.0);
  EXPECT_EQ(std::get<double>(list.at(2).value), -HUGE_VAL);
  EXPECT_TRUE(std::isnan(std::get<double>(list.at(3).value)));
  EXPECT_TRUE(std::get<bool>(list.at(4).value));
  EXPECT_EQ(std::get<std::string>(list.at(5).value), "é\"\n");
  EXPECT_NE(list.at(6).As<std::monostate>(), nullptr);
}

TEST(TreeTest, ASharedTensorIsStoredOnceAndComesBackShared) {
  const at::Tensor shared = at::ones({1000}).requires_grad_();
  const Tree tree{Dict{{"a", {shared}}, {"b", {Dict{{"c", {shared}}}}}, {"d", {shared.detach()}}}};
  EXPECT_LT(SaveTreeToBytes(tree).value().size(), 2 * shared.nbytes());
  const Tree loaded = RoundTrip(tree);
  EXPECT_TRUE(TensorIn(loaded.Find("a")).is_same(TensorIn(loaded.Find("b")->Find("c"))));
  EXPECT_TRUE(TensorIn(loaded.Find("a")).is_alias_of(TensorIn(loaded.Find("d"))));
  EXPECT_FALSE(TensorIn(loaded.Find("d")).requires_grad());
}

TEST(TreeTest, NamesThatCollideAndComplexTypesSurvive) {
  const at::Tensor wide = at::arange(2.0).to(at::kComplexDouble).mul(c10::complex<double>(1, 2));
  const Tree loaded = RoundTrip({Dict{{"a.b", {wide}},
                                      {"a", {Dict{{"b", {wide.conj()}}}}},
                                      {"__metadata__", {wide.to(at::kComplexHalf)}}}});
  EXPECT_TRUE(TensorIn(loaded.Find("a.b")).equal(wide));
  EXPECT_TRUE(TensorIn(loaded.Find("a")->Find("b")).equal(wide.conj()));
  EXPECT_EQ(TensorIn(loaded.Find("__metadata__")).scalar_type(), at::kComplexHalf);
  EXPECT_TRUE(TensorIn(loaded.Find("__metadata__")).to(at::kComplexDouble).equal(wide));
}

TEST(TreeTest, LoadsOntoTheChosenDevice) {
  const std::string bytes = SaveTreeToBytes({at::ones({2})}).value();
  const Tree loaded = LoadTreeFromBytes(bytes, {.device = c10::kMeta}).value().tree;
  EXPECT_TRUE(TensorIn(&loaded).is_meta());
}

TEST(TreeTest, WhatCannotBeSavedIsNamedAndLeavesNoFile) {
  const TempFolder folder;
  const auto save = [&](const Tree& tree) { return SaveTree(tree, folder.path() / "t"); };
  EXPECT_THAT(save({Dict{{"s", {at::ones({2}).to_sparse()}}}}), IsInvalid("'s'"));
  EXPECT_THAT(save({Dict{{"u", {at::Tensor()}}}}), IsInvalid("undefined"));
  EXPECT_THAT(save({Dict{{"t", {"\xff"}}}}), IsInvalid("UTF-8"));
  EXPECT_THAT(save({Dict{{"k", {}}, {"k", {}}}}), IsInvalid("'k' twice"));
  Tree deep;
  for (size_t depth = 0; depth < kMaxNesting; ++depth) deep = {Dict{{"d", deep}}};
  EXPECT_NE(RoundTrip(deep).Find("d"), nullptr);
  EXPECT_THAT(save({List{deep}}), IsInvalid("levels deep"));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

}  // namespace
}  // namespace torchd::test
