#include "core/module/graph/own_operators.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "torch/library.h"

#include "core/kernels/operators.h"
#include "core/module/graph/fusion.h"
#include "core/module/graph/nodes.h"
#include "core/module/graph/packed_nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;
using patterns::AnyNumber, patterns::Call, patterns::Constant, patterns::Either, patterns::Match,
    patterns::Named, patterns::Number, patterns::Pattern, patterns::Product, patterns::Sum;

// A graph holds an activation as its number.
Activation ActivationNumbered(int64_t number) {
  TORCH_CHECK(number >= 0 && number <= static_cast<int64_t>(kLastActivation),
              "there is no such activation");
  return static_cast<Activation>(number);
}

constexpr int64_t kNoLayer = -1;

Precision PrecisionOfLayer(int64_t index) {
  return index == kNoLayer ? Precision::kFp32 : LayerAt(index).precision();
}

c10::Symbol OwnSymbol(const char* name) {
  using Tensor = const at::Tensor&;
  using Maybe = const OptionalTensor&;
  static torch::Library library = [] {
    torch::Library own(torch::Library::FRAGMENT, "torchd", std::nullopt, __FILE__, __LINE__);
    own.def("activate", [](Tensor input, int64_t activation) {
      return Activate(input, ActivationNumbered(activation));
    });
    own.def("adaptive_avg_pool2d", &AdaptiveAveragePool);
    own.def("attention",
            [](Tensor query, Tensor key, Tensor value, Maybe mask, double dropout, bool is_causal,
               std::optional<double> scale, bool has_groups, int64_t layer) {
              return Attention(query, key, value, mask, dropout, is_causal, scale, has_groups,
                               PrecisionOfLayer(layer));
            });
    own.def("batch_norm", [](at::TensorList parts, Maybe weight, Maybe bias, Maybe mean,
                             Maybe variance, double epsilon, int64_t activation) {
      return BatchNorm(parts, weight, bias, mean, variance, epsilon,
                       ActivationNumbered(activation));
    });
    own.def("bmm", [](Tensor left, Tensor right) {
      const bool is_valid = left.dim() == 3 && right.dim() == 3 && left.size(0) == right.size(0);
      return is_valid ? MatMul(left, right) : left.bmm(right);
    });
    own.def("cat", &Cat);
    own.def("contiguous(Tensor(a) self) -> Tensor(a)", &Contiguous);
    own.def("either_layout(Tensor(a) self) -> Tensor(a)", &ContiguousOrChannelsLast);
    own.def("group_norm", [](Tensor input, int64_t groups, Maybe weight, Maybe bias, double epsilon,
                             int64_t activation) {
      return GroupNorm(input, groups, weight, bias, epsilon, ActivationNumbered(activation));
    });
    own.def("layer_norm", &LayerNorm);
    own.def("linear", &Linear);
    own.def("matmul", &MatMul);
    own.def("max_pool", &MaxPool);
    own.def("mean", &Mean);
    own.def("reshape(Tensor(a) self, int[] shape) -> Tensor(a)", &Reshape);
    own.def("rms_norm", &RmsNorm);
    own.def("softmax_weights", &SoftmaxWeights);
    own.def("upsample_for_reply", &UpsampleForReply);
    own.def("explicit_attention",
            [](Tensor query, Tensor key, Tensor value, Maybe added, double scale, int64_t layer) {
              return ExplicitAttention(query, key, value, added, scale, PrecisionOfLayer(layer));
            });
    return own;
  }();
  return c10::Symbol::fromQualString(std::string("torchd::") + name);
}

void Replace(jit::Node* node, const char* name, const std::vector<jit::NamedValue>& arguments) {
  node->output()->replaceAllUsesWith(InsertCall(node, OwnSymbol(name), arguments));
  node->destroy();
}

// One of torchd's operators that stands in for one of ATen's.
struct Twin {
  c10::Symbol kind;
  size_t given;  // ATen's number of arguments
  size_t taken;  // how many of them ours takes, from the first
  const char* name;
};
constexpr std::array<Twin, 10> kTwins = {
    {{c10::aten::adaptive_avg_pool2d, 2, 2, "adaptive_avg_pool2d"},
     {c10::aten::bmm, 2, 2, "bmm"},
     {c10::aten::cat, 2, 2, "cat"},
     {c10::aten::layer_norm, 6, 5, "layer_norm"},
     {c10::aten::linear, 3, 3, "linear"},
     {c10::aten::matmul, 2, 2, "matmul"},
     {c10::aten::max_pool2d, 6, 6, "max_pool"},
     {c10::aten::mean, 4, 4, "mean"},
     {c10::aten::reshape, 2, 2, "reshape"},
     {c10::aten::scaled_dot_product_attention, 8, 8, "attention"}}};

bool MakesContiguous(const jit::Node* node) {
  return node->kind() == c10::aten::contiguous && node->inputs().size() == 2 &&
         ConstantOrNone(node->inputs()[1]) == c10::IValue(at::MemoryFormat::Contiguous);
}

bool GivesWeights(jit::Node* node) {
  if (node->kind() != c10::aten::softmax || node->inputs().size() != 3 ||
      node->input(1)->type() != c10::IntType::get())
    return false;
  const jit::Node* const user = OnlyUser(node);
  return user != nullptr && (user->kind() == c10::aten::matmul || user->kind() == c10::aten::bmm);
}

// Whether the value is used only as the method's result, or as a part of that.
bool IsOnlyReturned(const jit::Value* value) {
  return std::ranges::all_of(value->uses(), [](const jit::Use& use) {
    const c10::Symbol kind = use.user->kind();
    if (kind == c10::prim::TupleConstruct || kind == c10::prim::DictConstruct)
      return IsOnlyReturned(use.user->output());
    return use.user == use.user->owningGraph()->return_node();
  });
}

void UseTwin(jit::Node* node) {
  if (node->kind() == c10::aten::upsample_bilinear2d && IsOnlyReturned(node->output())) {
    // The other overload ends with two scales, and can stand for this one if both are None.
    const at::ArrayRef<jit::Value*> in = node->inputs();
    if (in.size() == 4 || (in.size() == 5 && in[3]->mustBeNone() && in[4]->mustBeNone()))
      return Replace(node, "upsample_for_reply", {in[0], in[1], in[2], in[3]});
  }
  if (MakesContiguous(node)) return Replace(node, "contiguous", {node->input(0)});
  if (GivesWeights(node))
    return Replace(node, "softmax_weights", {node->input(0), node->input(1), node->input(2)});
  for (const auto& [kind, given, taken, name] : kTwins) {
    if (node->kind() != kind || node->inputs().size() != given) continue;
    const std::vector<jit::NamedValue> arguments(node->inputs().begin(),
                                                 node->inputs().begin() + taken);
    return Replace(node, name, arguments);
  }
  if (const Activation activation = ActivationOf(node);
      activation != Activation::kNone && !WritesToAnArgument(node))
    Replace(node, "activate", {node->input(0), static_cast<int64_t>(activation)});
}

// As in DenseNet, the input may be a concatenation, which then needs no copy of its own.
void UseOwnBatchNorm(jit::Node* node) {
  if (jit::constant_as<bool>(node->input(5)) != false) return;
  jit::Node* joined = node->input(0)->node();
  if (joined->kind() != OwnSymbol("cat") || joined->inputs().size() != 2 ||
      !IsConstantOne(joined->input(1)) || OnlyUser(joined) != node || MayWriteBetween(joined, node))
    joined = nullptr;
  jit::Value* const parts = joined != nullptr
                                ? joined->input(0)
                                : node->owningGraph()
                                      ->createList(c10::TensorType::get(), {node->input(0)})
                                      ->insertBefore(node)
                                      ->output();
  const auto activation = static_cast<int64_t>(AbsorbActivation(node));
  Replace(node, "batch_norm",
          {parts, node->input(1), node->input(2), node->input(3), node->input(4), node->input(7),
           activation});
  if (joined != nullptr) joined->destroy();
}

// A chain of operators, and the call that takes its place.
struct Idiom {
  Pattern pattern;
  const char* name;
  std::vector<jit::NamedValue> (*arguments)(const Match& match);
};

Idiom ExplicitAttentionIdiom() {
  enum : uint8_t { kQuery, kKey, kValue, kAdded, kFactor };
  const Pattern none = Constant({});
  const Pattern scores = Call("matmul", {Named(kQuery), Named(kKey)});
  const Pattern scaled = Either({scores, Product(scores, Named(kFactor, AnyNumber)),
                                 Call("div", {scores, Named(kFactor, AnyNumber)})});
  const Pattern weights =
      Call("softmax", {Either({scaled, Sum(scaled, Named(kAdded))}), Number(-1), none});
  return {
      Call("matmul", {weights, Named(kValue)}), "explicit_attention",
      [](const Match& match) -> std::vector<jit::NamedValue> {
        const auto& values = match.values;
        const double factor = values[kFactor] != nullptr ? *patterns::NumberIn(values[kFactor]) : 1;
        const bool divides = std::ranges::count(match.nodes, c10::aten::div, &jit::Node::kind) > 0;
        return {values[kQuery], values[kKey], values[kValue], OrNone(values[kAdded]),
                divides ? 1 / factor : factor};
      }};
}

Idiom RmsNormIdiom() {
  enum : uint8_t { kInput, kEpsilon };
  const Pattern x = Named(kInput);
  const Pattern mean =
      Call("mean", {Call("pow", {x, Number(2)}), Constant(std::vector<int64_t>{-1}), Constant(true),
                    Constant({})});
  return {Product(x, Call("rsqrt", {Sum(mean, Named(kEpsilon, AnyNumber))})), "rms_norm",
          [](const Match& match) -> std::vector<jit::NamedValue> {
            return {match.values[kInput], c10::IValue(),
                    *patterns::NumberIn(match.values[kEpsilon])};
          }};
}

void UseIdioms(jit::Node* node) {
  static const absl::NoDestructor<std::vector<Idiom>> idioms(
      {ExplicitAttentionIdiom(), RmsNormIdiom()});
  for (const auto& [pattern, name, arguments] : *idioms) {
    if (const std::optional<Match> match = FindExpression(pattern, node))
      return ReplaceExpression(*match, InsertCall(node, OwnSymbol(name), arguments(*match)));
  }
}

// `change` may destroy the node that it gets, earlier ones, and later ones.
void ForEachNode(jit::Block* block, void (*change)(jit::Node*)) {
  jit::Node* const marker = block->prependNode(block->owningGraph()->createNone());
  while (marker->next() != block->return_node()) {
    jit::Node* const node = marker->next();
    for (jit::Block* inner : node->blocks()) ForEachNode(inner, change);
    marker->moveAfter(node);
    change(node);
  }
  marker->destroy();
}

// Attention runs in the precision of the layer before it, which it gets as a last argument.
void LinkAttentionToLayers(jit::Graph& graph) {
  const c10::Symbol attention = OwnSymbol("attention");
  const c10::Symbol explicit_form = OwnSymbol("explicit_attention");
  int64_t layer = kNoLayer;
  for (jit::Node* node : NodesIn(graph.block())) {
    if (IsPackedLayer(node)) layer = ConstantOrNone(node->input(0)).toInt();
    if (node->kind() != attention && node->kind() != explicit_form) continue;
    const jit::WithInsertPoint here(node);
    node->addInput(graph.insertConstant(layer));
  }
}

}  // namespace

void UseOwnOperators(jit::Graph& graph) {
  ForEachNode(graph.block(), UseIdioms);
  ForEachNode(graph.block(), [](jit::Node* node) {
    node->kind() == c10::aten::batch_norm ? UseOwnBatchNorm(node) : UseTwin(node);
  });
  LinkAttentionToLayers(graph);
}

bool IsGroupNorm(const jit::Node* node) {
  return node->kind() == c10::aten::group_norm ||
         (node->kind() == c10::aten::instance_norm &&
          IsTrue(ConstantArgument(node, "use_input_stats")) &&
          node->namedInput("running_mean")->mustBeNone());
}

bool OnlyChangesLayout(const jit::Node* node) { return node->kind() == OwnSymbol("either_layout"); }

void KeepChannelsLast(jit::Graph& graph) {
  ForEachNode(graph.block(), [](jit::Node* node) {
    if (MakesContiguous(node)) return Replace(node, "either_layout", {node->input(0)});
    const std::string_view name = node->kind().toQualString();
    if (name.starts_with("aten::upsample_") || name == "aten::__interpolate")
      node->replaceInput(0, InsertCall(node, OwnSymbol("either_layout"), {node->input(0)}));
  });
}

void UseOwnGroupNorms(jit::Graph& graph) {
  ForEachNode(graph.block(), [](jit::Node* node) {
    if (!IsGroupNorm(node)) return;
    jit::Value* const groups =
        node->kind() == c10::aten::group_norm
            ? node->input(1)
            : InsertCall(node, c10::aten::size, {node->input(0), 1})->setType(c10::IntType::get());
    const auto activation = static_cast<int64_t>(AbsorbActivation(node));
    Replace(node, "group_norm",
            {node->input(0), groups, node->namedInput("weight"), node->namedInput("bias"),
             node->namedInput("eps"), activation});
  });
}

}  // namespace torchd
