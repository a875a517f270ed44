#include "core/module/module_state.h"

#include "ATen/ops/full.h"
#include "torch/nn/module.h"

#include "tests/support/testing.h"

namespace torchd::test {
namespace {

using enum ModuleState::Mode;

struct TiedNet : torch::nn::Module {
  explicit TiedNet(float value)
      : weight(register_parameter("weight", at::full({2, 3}, value))),
        bias(register_parameter("bias", at::full({3}, value), /*requires_grad=*/false)),
        row(register_buffer("row", weight.detach()[1])) {
    register_parameter("tied", weight);
  }

  float Sum() const { return (weight.sum() + bias.sum() + row.sum()).item<float>() / 12; }

  at::Tensor weight;
  at::Tensor bias;
  at::Tensor row;
};

std::string SavedNet(float value) {
  return ModuleState(TiedNet(value)).SaveToBytes({{"k", "v"}}).value();
}

TEST(ModuleStateTest, ACopyKeepsTheModulesMemoryAndAnAdoptionReplacesIt) {
  for (const ModuleState::Mode mode : {kCopy, kAdopt}) {
    const TiedNet net(1);
    const void* memory = net.weight.const_data_ptr();
    const auto loaded = ModuleState(net).LoadFromBytes(SavedNet(2), {.mode = mode});
    ASSERT_THAT(loaded, IsOk());
    EXPECT_EQ(loaded->metadata, (Metadata{{"k", "v"}}));
    EXPECT_EQ(net.Sum(), 2);
    EXPECT_EQ(net.weight.const_data_ptr() == memory, mode == kCopy);
    EXPECT_TRUE(net.row.is_alias_of(net.weight));
    EXPECT_TRUE(net.weight.requires_grad() && !net.bias.requires_grad());
  }
}

TEST(ModuleStateTest, AnAdoptionMovesToTheChosenDevice) {
  const TiedNet net(1);
  const ModuleState state(net);
  EXPECT_THAT(state.LoadFromBytes(SavedNet(2), {.device = c10::kMeta}), IsInvalid("adopt"));
  ASSERT_THAT(state.LoadFromBytes(SavedNet(2), {.mode = kAdopt, .device = c10::kMeta}), IsOk());
  EXPECT_TRUE(net.weight.is_meta() && net.bias.is_meta() && net.row.is_alias_of(net.weight));
}

TEST(ModuleStateTest, IsFoundInALargerTreeInAFile) {
  const TempFolder folder;
  const Tree tree{Tree::Dict{{"epoch", {3}},
                             {"model", ModuleState(TiedNet(2)).AsTree().value()},
                             {"ema", ModuleState(TiedNet(3)).AsTree().value()}}};
  ASSERT_THAT(SaveTree(tree, folder.path() / "model.safetensors"), IsOk());
  const TiedNet net(1);
  EXPECT_THAT(ModuleState(net).Load(folder.path(), {}), IsInvalid("'ema', 'model'"));
  EXPECT_EQ(
      ModuleState(net).Load(folder.path(), {.fit = {.key = "ema"}}).value().metadata.at("epoch"),
      "3");
  EXPECT_EQ(net.Sum(), 3);
}

TEST(ModuleStateTest, ARefusalChangesNothingAndAPartialLoadOnlyItsPart) {
  for (const ModuleState::Mode mode : {kCopy, kAdopt}) {
    const TiedNet net(1);
    const auto load = [&](const Tree::Dict& dict, bool partial) {
      return ModuleState(net).LoadFromBytes(SaveTreeToBytes({dict}).value(),
                                            {.mode = mode, .fit = {.partial = partial}});
    };
    const Tree::Member bias{"bias", {at::full({3}, 5.0F)}};
    EXPECT_THAT(load({bias}, false), IsInvalid("'weight' is missing"));
    EXPECT_THAT(
        load({bias, {"weight", {at::full({2, 3}, 2.0F)}}, {"tied", {at::full({2, 3}, 3.0F)}}},
             false),
        IsInvalid("ties the values"));
    EXPECT_EQ(net.Sum(), 1);
    ASSERT_THAT(load({bias}, true), IsOk());
    EXPECT_EQ(net.Sum(), (6 + 15 + 3) / 12);
  }
}

}  // namespace
}  // namespace torchd::test
