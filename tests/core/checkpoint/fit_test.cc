#include "core/checkpoint/fit.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using Names = std::vector<std::string>;
using Sources = std::map<std::string, std::string>;

absl::StatusOr<Fit> Plan(const Names& parameters, const Names& checkpoint,
                         const Names& buffers = {}, const FitOptions& options = {}) {
  StateSpec spec;
  for (const std::string& name : parameters) spec.tensors.push_back({.name = name});
  for (const std::string& name : buffers)
    spec.tensors.push_back({.name = name, .is_parameter = false});
  std::vector<StoredTensor> entries;
  entries.reserve(checkpoint.size());
  for (const std::string& name : checkpoint) entries.push_back({.name = name});
  return PlanFit(spec, entries, options);
}

TEST(FitTest, ExactNamesWin) {
  const Fit fit = Plan({"w", "model.w"}, {"model.w", "w"}).value();
  EXPECT_EQ(fit.sources, (Sources{{"w", "w"}, {"model.w", "model.w"}}));
  EXPECT_THAT(fit.notes, testing::IsEmpty());
}

TEST(FitTest, APrefixIsStrippedFromAllNamesAlike) {
  EXPECT_EQ(Plan({"w", "model.w"}, {"model.w", "model.model.w"}).value().sources,
            (Sources{{"w", "model.w"}, {"model.w", "model.model.w"}}));
}

TEST(FitTest, AWrapperAroundTheModuleIsSeenThrough) {
  EXPECT_EQ(Plan({"net.a.w", "net.b.w"}, {"module.a.w", "module.b.w"}).value().sources,
            (Sources{{"net.a.w", "module.a.w"}, {"net.b.w", "module.b.w"}}));
}

TEST(FitTest, AnyPrefixIsStrippedIfThatGivesAFullMatch) {
  EXPECT_EQ(Plan({"w"}, {"teacher.w"}).value().sources, (Sources{{"w", "teacher.w"}}));
  EXPECT_THAT(Plan({"w"}, {"student.w", "teacher.w"}), IsInvalid("is not in the module"));
  EXPECT_THAT(Plan({"student.w"}, {"teacher.w"}), IsInvalid("is missing"));
}

TEST(FitTest, TwoCandidatesForOneTensorAreRefused) {
  EXPECT_THAT(Plan({"w"}, {"w", "module.w"}), IsInvalid("'module.w' is not in the module"));
  EXPECT_THAT(Plan({"LayerNorm.bias"}, {"LayerNorm.bias", "LayerNorm.beta"}),
              IsInvalid("'LayerNorm.beta'"));
}

TEST(FitTest, OldNamesMatchInEitherDirection) {
  EXPECT_EQ(Plan({"a.LayerNorm.weight", "c.weight_g"},
                 {"a.LayerNorm.gamma", "c.parametrizations.weight.original0"})
                .value()
                .sources,
            (Sources{{"a.LayerNorm.weight", "a.LayerNorm.gamma"},
                     {"c.weight_g", "c.parametrizations.weight.original0"}}));
}

TEST(FitTest, OnlyBuffersCanBeOptional) {
  EXPECT_THAT(Plan({"w"}, {"w"}, {"bn.num_batches_tracked", "cache"}, {.optional = {"cache"}}),
              IsOk());
  EXPECT_THAT(Plan({"w"}, {"w"}, {"bn.running_mean"}), IsInvalid("'bn.running_mean' is missing"));
  EXPECT_THAT(Plan({"w"}, {"w"}, {"inv_freq"}), IsInvalid("checkpoint.optional"));
  EXPECT_THAT(Plan({"w", "b"}, {"w"}, {}, {.optional = {"*"}}), IsInvalid("'b' is missing"));
}

TEST(FitTest, LoadingNothingIsNoSuccess) {
  EXPECT_THAT(Plan({}, {}, {"position_ids"}), IsInvalid("none of"));
}

}  // namespace
}  // namespace torchd::test
