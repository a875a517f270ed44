#include "core/module/eager/clone.h"

#include <string>
#include <vector>

#include "torch/nn/modules/batchnorm.h"
#include "torch/nn/modules/container/moduledict.h"
#include "torch/nn/modules/container/modulelist.h"
#include "torch/nn/modules/container/parameterlist.h"
#include "torch/nn/modules/container/sequential.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/modules/rnn.h"

#include "core/tensor/counters.h"
#include "core/tensor/scope.h"
#include "tests/support/clone_checks.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

namespace nn = torch::nn;

struct Net : nn::Module {
  Net() {
    list->push_back(twice);
    list->push_back(nn::BatchNorm1d(3));
    dict->update({{"head", head.ptr()}});
    extra->append(torch::randn({3}));
  }

  at::Tensor Run(const at::Tensor& x) {
    const at::Tensor hidden = list[0]->as<nn::Linear>()->forward(chain->forward(x)) + first_row;
    return std::get<0>(lstm(head(hidden + extra[0]).matmul(tied).unsqueeze(0)));
  }

  nn::Linear twice{3, 3};
  nn::Linear head{3, 3};
  nn::Sequential chain = register_module("chain", nn::Sequential(twice, nn::Linear(3, 3), twice));
  nn::ModuleList list = register_module("list", nn::ModuleList());
  nn::ModuleDict dict = register_module("dict", nn::ModuleDict());
  nn::ParameterList extra = register_module("extra", nn::ParameterList());
  nn::LSTM lstm = register_module("lstm", nn::LSTM(3, 2));
  at::Tensor tied = register_parameter("tied", head->weight);
  at::Tensor first_row = head->weight.detach()[0];
};

Tensors TensorsOf(const nn::Module& module) {
  Tensors tensors;
  for (const auto& item : module.named_parameters()) tensors[item.key()] = item.value();
  for (const auto& item : module.named_buffers()) tensors[item.key()] = item.value();
  return tensors;
}

TEST(EagerCloneTest, KeepsWhatTheSourceWasBuiltWithAndWhatWasChangedSince) {
  Net source;
  nn::BatchNorm1dImpl& norm = *source.list[1]->as<nn::BatchNorm1d>();
  source.twice->bias.set_requires_grad(false);
  source.chain[1]->as<nn::Linear>()->weight.set_data(source.twice->weight.t());
  norm.to(at::kDouble);
  SetKind(norm.running_mean, KindHierarchy::Create({{"mean", {}}})->Find("mean").value());
  source.list->eval();
  norm.train();

  const std::shared_ptr<Net> clone = CloneModuleAs(source).value();
  const at::Tensor x = torch::randn({2, 3});
  EXPECT_TRUE(clone->Run(x).equal(source.Run(x)));
  EXPECT_EQ(clone->chain[0], clone->chain[2]);
  EXPECT_EQ(clone->chain[0], clone->list[0]);
  EXPECT_NE(clone->chain[0], source.chain[0]);
  const auto modes = [](const Net& net) {
    std::vector<bool> training;
    for (const auto& module : net.modules(/*include_self=*/false))
      training.push_back(module->is_training());
    return training;
  };
  EXPECT_EQ(modes(*clone), modes(source));
  EXPECT_FALSE(clone->twice->is_training());
  ExpectFaithful(TensorsOf(source), TensorsOf(*clone));
  EXPECT_TRUE(clone->first_row.equal(clone->head->weight[0]));
}

TEST(EagerCloneTest, GradientsStayInTheClone) {
  const Net source;
  const std::shared_ptr<Net> clone = CloneModuleAs(source).value();
  clone->Run(torch::randn({2, 3})).sum().backward();
  EXPECT_TRUE(clone->tied.grad().defined());
  EXPECT_FALSE(source.tied.grad().defined());
}

TEST(EagerCloneTest, KeepsTheDeviceAndCopiesNoWeights) {
  const nn::LinearImpl source(64, 64);
  EXPECT_EQ(CloneModuleAs(source, 64, 64).value()->weight.const_data_ptr(),
            source.weight.const_data_ptr());
  const auto on_meta = [] {
    auto module = std::make_shared<nn::Module>();
    module->register_parameter("weight", torch::empty({2}, at::kMeta));
    return module;
  };
  const auto on_cpu = [] {
    auto module = std::make_shared<nn::Module>();
    module->register_parameter("weight", torch::empty({2}));
    return module;
  };
  EXPECT_TRUE(CloneModule(*on_meta(), on_cpu).value()->parameters()[0].is_meta());
}

TEST(EagerCloneTest, HoldsNothingOfItsSource) {
  const int64_t live = TotalScopeCounters().live();
  auto module = std::make_shared<Net>();
  const std::weak_ptr<nn::Module> first = module;
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight(
      module->tied.getIntrusivePtr());
  const at::Tensor x = at::ones({1, 3});
  const auto answer = module->Run(x).sum().item<float>();
  module = CloneModuleAs(*module).value();
  EXPECT_TRUE(first.expired());
  EXPECT_TRUE(weight.expired());
  ExpectNoGrowth(module, [](const auto& source) { return CloneModuleAs(*source).value(); });
  EXPECT_EQ(module->Run(x).sum().item<float>(), answer);
  module.reset();
  EXPECT_EQ(TotalScopeCounters().live(), live + 1);
}

TEST(EagerCloneTest, NothingOfACloneBelongsToAScope) {
  const Net source;
  Scope scope;
  const std::shared_ptr<Net> clone = CloneModuleAs(source).value();
  EXPECT_EQ(scope.End().escaped_bytes, 0U);
}

struct Caching : nn::Module, CloneFinalizer {
  Caching(std::string name, std::vector<std::string>* log)
      : nn::Module(std::move(name)), log(log) {}

  void FinalizeClone() override {
    log->push_back(name());
    doubled = layer->weight * 2;
  }

  std::vector<std::string>* log;
  nn::Linear layer = register_module("layer", nn::Linear(2, 2));
  at::Tensor doubled = layer->weight * 2;
  at::Tensor stale = layer->weight + 1;
};

TEST(EagerCloneTest, FinalizersRunOnceOnEachCloneChildrenFirst) {
  std::vector<std::string> log;
  const auto build = [&] {
    auto root = std::make_shared<Caching>("root", &log);
    const auto shared = root->register_module("a", std::make_shared<Caching>("shared", &log));
    root->register_module("b", std::make_shared<Caching>("b", &log))->register_module("c", shared);
    return root;
  };
  const std::shared_ptr<Caching> source = build();
  const auto clone = std::dynamic_pointer_cast<Caching>(CloneModule(*source, build).value());
  EXPECT_THAT(log, testing::ElementsAre("shared", "b", "root"));
  EXPECT_TRUE(clone->doubled.equal(source->layer->weight * 2));
  EXPECT_TRUE(clone->stale.isnan().all().item<bool>());
}

TEST(EagerCloneTest, ABuilderThatMakesSomethingElseIsRefused) {
  const auto unlike = [](const char* name) {
    return Fails(absl::StatusCode::kFailedPrecondition, name);
  };
  Net grown;
  grown.list->push_back(nn::Linear(1, 1));
  EXPECT_THAT(CloneModuleAs(grown), unlike("'list.2'"));
  Net with_buffer;
  with_buffer.head->register_buffer("new", at::ones({1}));
  EXPECT_THAT(CloneModuleAs(with_buffer), unlike("'dict.head.new'"));

  const nn::Linear layer(2, 2);
  const nn::Sequential twice(layer, layer);
  EXPECT_THAT(
      CloneModule(*twice, [] { return nn::Sequential(nn::Linear(2, 2), nn::Linear(2, 2)).ptr(); }),
      unlike("'1'"));
  EXPECT_THAT(CloneModule(*twice, [&] { return nn::Sequential(layer, layer).ptr(); }),
              unlike("shares with the source"));
}

}  // namespace
}  // namespace torchd::test
