#include "core/module/script/script_module.h"

#include <sstream>
#include <string>

#include "torch/csrc/jit/api/module.h"
#include "torch/csrc/jit/mobile/import.h"
#include "torch/csrc/jit/serialization/import.h"

#include "core/module/module_state.h"
#include "core/tensor/parameter.h"
#include "tests/support/clone_checks.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

namespace jit = torch::jit;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;
using Depth = ScriptModule::Depth;

// `a` and `b` share a class, as layers in a saved file do, and `again` is `a`.
ScriptModule Make() {
  jit::Module a("__torch__.Scale");
  a.register_parameter("weight", MakeParameter(at::full({2, 2}, 2.0)), /*is_buffer=*/false);
  a.register_attribute("training", c10::BoolType::get(), true);
  a.define("def forward(self, x):\n  return x * self.weight[0]\n");
  const jit::Module b = a.deepcopy();
  b._ivalue()->setAttr("weight", MakeParameter(at::full({2, 2}, 3.0, at::kDouble).t(), false));

  jit::Module net("__torch__.Net");
  net.register_attribute("training", c10::BoolType::get(), true);
  net.register_parameter("tied", a.attr("weight").toTensor(), /*is_buffer=*/false);
  net.register_buffer("row", a.attr("weight").toTensor().detach()[1]);
  net.register_attribute("seen", c10::ListType::ofTensors(),
                         c10::List<at::Tensor>({at::ones({1})}));
  net.register_module("a", a);
  net.register_module("b", b);
  net.register_module("again", a);
  net.define(R"(
def forward(self, x, shift: float = 0.0):
  self.seen.append(x)
  return self.b.forward(self.a.forward(x)) + shift

def count(self, x):
  return len(self.seen)
)");
  return ScriptModule::FromValue(net._ivalue()).value();
}

Values X() { return {{"x", at::ones({2})}}; }

double Answer(const ScriptModule& module) {
  return module.FindMethod("forward")->Call(X()).value()[0].tensor()->sum().item<double>();
}

int64_t Count(const ScriptModule& module) {
  return std::get<int64_t>(module.FindMethod("count")->Call(X()).value()[0].value);
}

Tensors TensorsOf(const ScriptModule& module) {
  Tensors tensors;
  for (const auto& named : module.Parameters()) tensors.insert(named);
  for (const auto& named : module.Buffers()) tensors.insert(named);
  return tensors;
}

ScriptModule Child(const ScriptModule& module, size_t index) {
  return module.Children()[index].second;
}

jit::Module LoadWithLibTorch(const std::string& bytes) {
  std::istringstream file(bytes);
  return jit::load(file);
}

TEST(ScriptModuleTest, ListsItsOwnMembersOrAll) {
  const ScriptModule net = Make();
  ASSERT_THAT(Child(net, 1).RegisterChild("inner", Make().value()), IsOk());
  EXPECT_THAT(net.Parameters(Depth::kOwn), ElementsAre(Key("tied")));
  EXPECT_EQ(net.Parameters().size(), 8U);
  EXPECT_THAT(net.Buffers(Depth::kOwn), ElementsAre(Key("row")));
  EXPECT_THAT(net.Buffers(), ElementsAre(Key("row"), Key("b.inner.row")));
  EXPECT_THAT(net.Children(), ElementsAre(Key("a"), Key("b"), Key("again")));
  EXPECT_THAT(net.Children(Depth::kRecursive),
              ElementsAre(Key("a"), Key("b"), Key("b.inner"), Key("b.inner.a"), Key("b.inner.b"),
                          Key("b.inner.again"), Key("again")));
  EXPECT_EQ(Child(net, 0).type_name(), "Scale");
}

TEST(ScriptModuleTest, TrainAndEvalReachTheChildren) {
  const ScriptModule net = Make();
  net.Eval();
  EXPECT_FALSE(net.is_training() || Child(net, 1).is_training());
  Child(net, 1).Train();
  EXPECT_FALSE(net.is_training());
  EXPECT_TRUE(Child(net, 1).is_training());
}

TEST(ScriptModuleTest, MovingToADeviceKeepsTiesAndHandles) {
  const ScriptModule net = Make();
  const at::Tensor tied = TensorsOf(net)["tied"];
  ASSERT_THAT(net.To(at::kMeta), IsOk());
  Tensors moved = TensorsOf(net.Clone().value());
  for (const auto& [name, tensor] : moved) EXPECT_TRUE(tensor.is_meta()) << name;
  EXPECT_TRUE(tied.is_meta() && tied.requires_grad());
  EXPECT_TRUE(moved["row"].is_alias_of(moved["a.weight"]));
  EXPECT_TRUE(net.value().toObjectRef().getAttr("seen").toTensorVector()[0].is_meta());
  EXPECT_FALSE(Make().To(c10::Device(c10::kXLA, 0)).ok());
}

TEST(ScriptModuleTest, WhatIsRegisteredReachesNeitherSiblingsNorClonesAndIsSaved) {
  const ScriptModule net = Make();
  const ScriptModule before = net.Clone().value();
  const ScriptModule a = Child(net, 0);
  ASSERT_THAT(a.RegisterParameter("bias", MakeParameter(at::full({1}, 5.0))), IsOk());
  ASSERT_THAT(a.RegisterBuffer("steps", at::full({1}, 7)), IsOk());
  ASSERT_THAT(a.AddConstant("size", c10::ivalue::Tuple::create(1, "two")), IsOk());
  ASSERT_THAT(net.RegisterChild("c", Child(Make(), 1).value()), IsOk());
  EXPECT_THAT(Child(net, 2).Parameters(), ElementsAre(Key("weight"), Key("bias")));
  for (const ScriptModule& other : {Child(net, 1), Child(before, 0)}) {
    EXPECT_THAT(other.Parameters(), ElementsAre(Key("weight")));
    EXPECT_FALSE(other.FindConstant("size").has_value());
  }
  EXPECT_EQ(Answer(net), 12);
  EXPECT_EQ(Answer(a), 4);

  jit::Module saved = LoadWithLibTorch(net.Save().value());
  const jit::Module saved_a = saved.attr("a").toModule();
  EXPECT_EQ(saved_a.attr("bias").toTensor().item<float>(), 5);
  EXPECT_EQ((*saved_a.named_buffers().begin()).name, "steps");
  EXPECT_EQ(saved_a.type()->getConstant("size"), *a.FindConstant("size"));
  EXPECT_FALSE(saved.attr("b").toModule().hasattr("bias"));
  EXPECT_TRUE(saved.attr("c").isModule());
  EXPECT_EQ(saved.forward({at::ones({2})}).toTensor().sum().item<double>(), 12);
  EXPECT_EQ(Answer(ScriptModule::Load(*StringSource(before.Save().value())).value()), 12);
}

TEST(ScriptModuleTest, RegisteringTakesATensorOutOfItsScope) {
  const ScriptModule net = Make();
  Scope scope;
  ASSERT_THAT(net.RegisterParameter("bias", MakeParameter(at::ones({4}))), IsOk());
  EXPECT_EQ(scope.End().escaped_bytes, 0U);
}

TEST(ScriptModuleTest, RefusesWhatTorchScriptCannotHold) {
  const ScriptModule net = Make();
  EXPECT_THAT(net.RegisterBuffer("cache", at::ones({1}), /*persistent=*/false),
              IsInvalid("'cache' cannot be non-persistent"));
  EXPECT_THAT(net.RegisterChild("child", at::ones({1})), IsInvalid("no script module, but Tensor"));
  EXPECT_THAT(Child(net, 0).RegisterChild("parent", net.value()), IsInvalid("its own parent"));
  EXPECT_THAT(net.RegisterParameter("sum", TensorsOf(net)["tied"].sum()), IsInvalid("no leaf"));
  EXPECT_THAT(net.RegisterParameter("x.y", at::ones({1})), IsInvalid("'x.y' is no name"));
  EXPECT_THAT(net.AddConstant("table", at::ones({1})), IsInvalid("expected a number"));
  for (const char* taken : {"row", "a", "forward"})
    EXPECT_THAT(net.AddConstant(taken, 1), Fails(absl::StatusCode::kAlreadyExists, taken));
  EXPECT_EQ(TensorsOf(net).size(), TensorsOf(Make()).size());
}

TEST(ScriptModuleTest, FindsAMethodAndItsGraphs) {
  const ScriptModule net = Make();
  EXPECT_THAT(net.FindMethod("counts"), Fails(absl::StatusCode::kNotFound, "'forward', 'count'"));
  const ScriptModule::Method forward = net.FindMethod("forward").value();
  EXPECT_EQ(forward.schema(), "forward(Tensor x, float shift=0.) -> Tensor");
  EXPECT_THAT(forward.Call({{"x", at::ones({2})}, {"shfit", 1.0}}).status(), IsInvalid("'shfit'"));
  EXPECT_THAT(forward.Graph(), HasSubstr("prim::CallMethod"));
  const std::string optimized = forward.OptimizedGraph(X()).value();
  EXPECT_THAT(optimized, HasSubstr("aten::mul"));
  EXPECT_THAT(optimized,
              testing::Not(testing::AnyOf(HasSubstr("CallMethod"), HasSubstr("prim::profile"))));
  EXPECT_EQ(Count(net), 1);
  EXPECT_THAT(forward.OptimizedGraph({{"x", at::ones({3})}}), IsInvalid("size"));
}

TEST(ScriptModuleTest, SavesForTheLiteInterpreter) {
  std::istringstream file(Make().SaveForMobile().value());
  EXPECT_EQ(jit::_load_for_mobile(file).forward({at::ones({2})}).toTensor().sum().item<double>(),
            12);
}

TEST(ScriptCloneTest, KeepsTensorsTiesAndModesAndSharesNothingMutable) {
  const ScriptModule source = Make();
  Child(source, 1).Eval();
  SetKind(TensorsOf(source)["row"], KindHierarchy::Create({{"row", {}}})->Find("row").value());
  const ScriptModule clone = source.Clone().value();
  EXPECT_EQ(Answer(clone), 12);
  EXPECT_EQ(Count(clone), 2);
  EXPECT_EQ(Count(source), 1);
  EXPECT_TRUE(Child(clone, 0).value().isSameIdentity(Child(clone, 2).value()));
  EXPECT_FALSE(Child(clone, 0).value().isSameIdentity(Child(source, 0).value()));
  EXPECT_TRUE(clone.is_training() && Child(clone, 0).is_training());
  EXPECT_FALSE(Child(clone, 1).is_training());
  ExpectFaithful(TensorsOf(source), TensorsOf(clone));
}

TEST(ScriptCloneTest, ClonesChildrenInsideListsAndDicts) {
  const c10::IValue child = Child(Make(), 0).value();
  c10::impl::GenericList list(child.type());
  list.push_back(child);
  c10::impl::GenericDict dict(c10::StringType::get(), child.type());
  dict.insert("key", child);
  jit::Module holder("__torch__.Holder");
  holder.register_attribute("list", c10::ListType::create(child.type()), list);
  holder.register_attribute("dict", c10::DictType::create(c10::StringType::get(), child.type()),
                            dict);

  const jit::Module clone = ScriptModule::FromValue(holder._ivalue())->Clone()->value().toModule();
  const c10::IValue copy = clone.attr("list").toListRef()[0];
  EXPECT_FALSE(copy.isSameIdentity(child));
  EXPECT_TRUE(copy.isSameIdentity(clone.attr("dict").toGenericDict().at("key")));
}

TEST(ScriptCloneTest, HoldsNothingOfItsSource) {
  ScriptModule module = Make();

  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight(
      TensorsOf(module)["tied"].getIntrusivePtr());
  module = module.Clone().value();

  EXPECT_TRUE(weight.expired());
  ExpectNoGrowth(module, [](const ScriptModule& source) { return source.Clone().value(); });
  EXPECT_EQ(Answer(module), 12);
}

TEST(ScriptModuleTest, ItsStateIsSavedAndLoaded) {
  const ScriptModule trained = Make();
  trained.Parameters()[0].second.detach().add_(1);
  const std::string bytes = ModuleState(trained).SaveToBytes().value();
  for (const auto mode : {ModuleState::Mode::kCopy, ModuleState::Mode::kAdopt}) {
    const ScriptModule module = Make();
    ASSERT_THAT(ModuleState(module).LoadFromBytes(bytes, {.mode = mode}), IsOk());
    const Values outputs = module.FindMethod("forward")->Call({{"x", at::ones({2})}}).value();
    EXPECT_EQ(outputs[0].tensor()->sum().item<double>(), 2 * 3 * 3);
  }
}

}  // namespace
}  // namespace torchd::test
