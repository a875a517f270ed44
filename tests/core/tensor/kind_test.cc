#include "core/tensor/kind.h"

#include <thread>

#include "ATen/TensorIndexing.h"
#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/dropout.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/where.h"
#include "c10/core/InferenceMode.h"

#include "core/checkpoint/tree.h"
#include "core/tensor/clone.h"
#include "core/tensor/cloner.h"
#include "core/tensor/errors.h"
#include "core/tensor/parameter.h"
#include "tests/support/testing.h"

namespace torchd::test {
namespace {

// Each test runs with autograd and in inference mode, which treat views differently.
class KindTest : public testing::TestWithParam<bool> {
 protected:
  at::Tensor Of(std::string_view kind) const {
    at::Tensor tensor = at::ones({2, 2});
    SetKind(tensor, kinds_.Find(kind).value());
    return tensor;
  }

  static std::string Name(const at::Tensor& tensor) { return std::string(KindOf(tensor).name()); }

  template <typename Operation>
  static absl::Status Try(Operation operation) {
    return CatchErrors([&] {
      operation();
      return absl::OkStatus();
    });
  }

  const KindHierarchy kinds_ =
      KindHierarchy::Create(
          {{"spectrogram", {"signal"}}, {"mel", {"spectrogram", "image"}}, {"text", {}}})
          .value();
  const c10::InferenceMode mode_{GetParam()};
  const KindTracking tracking_;
};
INSTANTIATE_TEST_SUITE_P(Inference, KindTest, testing::Bool());

TEST_P(KindTest, PassesThroughOperationsAndIndexing) {
  using at::indexing::Slice;
  const at::Tensor x = Of("spectrogram");
  const at::Tensor plain = Of("");
  for (const at::Tensor& result : {x + 1,
                                   plain * x,
                                   plain.matmul(x),
                                   x.sum(),
                                   x.t(),
                                   x[0],
                                   x[0][1],
                                   x.reshape({4}),
                                   x.t().reshape({4}),
                                   x.index({Slice(), 1}),
                                   x.index({plain > 0}),
                                   plain.index({x > 0}),
                                   x.to(at::kDouble),
                                   x.detach(),
                                   x.clone(),
                                   x.contiguous(),
                                   x.chunk(2)[1],
                                   x.unbind()[0],
                                   std::get<1>(x.max(0)),
                                   at::cat({plain, x}),
                                   at::where(plain > 0, plain, x),
                                   x.to_sparse().to_dense(),
                                   x.softmax(0),
                                   x.argsort()}) {
    EXPECT_EQ(Name(result), "spectrogram") << result;
  }
  EXPECT_EQ(Name(plain), "");
  EXPECT_EQ(Name(plain + 1), "");
}

TEST_P(KindTest, TheMostDerivedKindWinsInAnyOrder) {
  EXPECT_EQ(Name(Of("signal") + Of("spectrogram")), "spectrogram");
  EXPECT_EQ(Name(Of("mel") + Of("signal")), "mel");
  EXPECT_EQ(Name(Of("image") + Of("mel")), "mel");
  EXPECT_EQ(Name(at::cat({Of("image"), Of("signal"), Of("mel")})), "mel");
}

TEST_P(KindTest, UnrelatedKindsMeetingIsAnErrorThatNamesBoth) {
  EXPECT_THAT(Try([&] { return Of("text") + Of("mel"); }),
              IsInvalid("'text' and 'mel' meet in aten::add"));
  // Having a descendant in common does not relate two kinds.
  EXPECT_THAT(Try([&] { return Of("image") * Of("signal"); }), IsInvalid("'image' and 'signal'"));
  const at::Tensor x = Of("text");
  EXPECT_THAT(Try([&] { x.add_(Of("mel")); }), IsInvalid("'text' and 'mel'"));
  EXPECT_EQ(x.sum().item<float>(), 4);
}

TEST_P(KindTest, AParameterKeepsItsKindToItself) {
  const at::Tensor weight = MakeParameter(Of("text"), /*requires_grad=*/false);
  EXPECT_EQ(Name(Of("mel").matmul(weight.t())), "mel");
  for (const at::Tensor& result :
       {weight + 1, weight[0], weight.detach(), at::dropout(weight, 0, false)})
    EXPECT_EQ(Name(result), "");
  EXPECT_EQ(Name(weight), "text");
  EXPECT_EQ(Name(TensorCloner().Clone(weight) + Of("mel")), "mel");
}

TEST_P(KindTest, AWritePassesItsKindToTheBaseAndItsOtherViews) {
  at::Tensor out = Of("");
  const at::Tensor earlier = out.t();
  out[0][1].copy_(Of("signal").sum());
  EXPECT_EQ(Name(out), "signal");
  out.index_put_({1}, Of("mel")[0]);
  EXPECT_EQ(Name(out), "mel");
  EXPECT_EQ(Name(earlier + 1), "mel");
  EXPECT_THAT(Try([&] { earlier[0].copy_(Of("text")[0]); }), IsInvalid("'mel' and 'text'"));
}

TEST_P(KindTest, AnOperandThatIsReturnedAsItIsKeepsItsOwnKind) {
  const at::Tensor plain = Of("");
  EXPECT_EQ(Name(plain.type_as(Of("mel"))), "mel");
  EXPECT_EQ(Name(plain), "");
}

TEST_P(KindTest, OnlyAThreadThatTracksThemPassesThemOn) {
  const at::Tensor x = Of("mel");
  std::thread([&] { EXPECT_EQ(Name(x + 1), ""); }).join();
  {
    const KindTracking paused(false);
    EXPECT_EQ(Name(x + Of("text")), "");
    EXPECT_EQ(Name(CloneTensor(x)), "mel");
    EXPECT_EQ(Name(TensorCloner().Clone(x)), "mel");
  }
  EXPECT_EQ(Name(x + 1), "mel");
}

TEST_P(KindTest, SurvivesACheckpoint) {
  const std::string file =
      SaveTreeToBytes({Tree::Dict{{"a", {Of("mel")}}, {"b", {Of("")}}}}, {{"step", "3"}}).value();
  EXPECT_EQ(ReadSafetensorsHeader(*StringSource(file)).value().metadata,
            (Metadata{{"__torchd__", R"({"kinds":{"a":"mel"},"version":1})"}, {"step", "3"}}));
  const Tree read = LoadTreeFromBytes(file, {.kinds = kinds_}).value().tree;
  EXPECT_EQ(Name(*read.Find("a")->As<at::Tensor>()), "mel");
  EXPECT_EQ(Name(*read.Find("b")->As<at::Tensor>()), "");
  EXPECT_THAT(LoadTreeFromBytes(file, {.kinds = KindHierarchy()}),
              IsInvalid("tensor 'a': there is no kind 'mel'"));
}

TEST(KindHierarchyTest, RefusesCyclesAndEmptyNames) {
  EXPECT_THAT(KindHierarchy::Create({{"a", {"b"}}, {"b", {"c", "a"}}}),
              IsInvalid("'a' derives from itself"));
  EXPECT_THAT(KindHierarchy::Create({{"a", {""}}}), IsInvalid("empty"));
}

}  // namespace
}  // namespace torchd::test
