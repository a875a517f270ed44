#include "core/module/script/row_mixing.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

#include "core/module/script/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// clang-format off
constexpr auto kReadValues = std::to_array<std::string_view>({
    "_local_scalar_dense", "allclose", "Bool", "Complex", "ComplexImplicit", "equal", "Float",
    "FloatImplicit", "Int", "IntImplicit", "is_nonzero", "item", "ScalarImplicit"});

constexpr auto kReductions = std::to_array<std::string_view>({
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero",
    "linalg_vector_norm", "max", "mean", "median", "min", "nanmean", "nansum", "norm", "prod",
    "quantile", "std", "std_mean", "sum", "var", "var_mean"});
// clang-format on

bool SumsUpATensor(const jit::Node* node) {
  if (IsOneOf(node, kReadValues) || node->kind() == c10::prim::tolist) return true;
  if (!IsOneOf(node, kReductions) || node->maybeSchema() == nullptr ||
      node->schema().argumentIndexWithName("other"))
    return false;
  const std::optional<int> dim = node->schema().argumentIndexWithName("dim");
  if (!dim || node->input(*dim)->mustBeNone()) return true;
  const c10::IValue dims = ConstantArgument(node, "dim");
  return dims.isIntList() && dims.toIntList().empty();
}

bool Raises(const jit::Block* block) {
  const auto is_raise = [](const jit::Node* node) {
    return node->kind() == c10::prim::RaiseException;
  };
  return std::any_of(block->nodes().begin(), block->nodes().end(), is_raise);
}

// Follows the inputs' values through the graph, by families of aliases.
class Flow {
 public:
  explicit Flow(const Aliases& aliases) : aliases_(aliases) {}

  void AddInput(const jit::Value* value) {
    if (HoldsTensors(value)) has_changed_ |= from_inputs_.insert(aliases_.FamilyOf(value)).second;
  }

  // The operator by which the value depends on all rows; null if it does not.
  const jit::Node* MixerOf(const jit::Value* value) const {
    const auto found = mixers_.find(aliases_.FamilyOf(value));
    return found != mixers_.end() ? found->second : nullptr;
  }

  // `deciding` is the mixer of the condition that the block runs under, if it has one.
  void Visit(const jit::Block* block, const jit::Node* deciding) {
    for (const jit::Node* node : block->nodes())
      node->blocks().empty() ? VisitOperator(node, deciding) : VisitBranches(node, deciding);
  }

  bool TakeChanged() { return std::exchange(has_changed_, false); }

 private:
  const jit::Node* FirstMixerOf(at::ArrayRef<const jit::Value*> values) const {
    for (const jit::Value* value : values) {
      if (const jit::Node* mixer = MixerOf(value)) return mixer;
    }
    return nullptr;
  }

  void Mix(const jit::Value* value, const jit::Node* mixer) {
    if (mixer != nullptr) has_changed_ |= mixers_.emplace(aliases_.FamilyOf(value), mixer).second;
  }

  void VisitOperator(const jit::Node* node, const jit::Node* deciding) {
    const bool sees_inputs = std::ranges::any_of(node->inputs(), [&](const jit::Value* input) {
      return from_inputs_.contains(aliases_.FamilyOf(input));
    });
    const jit::Node* mixer = FirstMixerOf(node->inputs());
    if (mixer == nullptr && sees_inputs && SumsUpATensor(node)) mixer = node;
    for (const jit::Value* output : node->outputs()) {
      if (sees_inputs) AddInput(output);
      Mix(output, mixer);
    }
    if (WritesToAnArgument(node) || node->kind() == c10::prim::SetAttr)
      Mix(node->input(0), mixer != nullptr ? mixer : deciding);
  }

  void VisitBranches(const jit::Node* node, const jit::Node* deciding) {
    const bool is_loop = node->kind() == c10::prim::Loop;
    const jit::Node* mixer = FirstMixerOf(node->inputs());
    if (!is_loop && std::ranges::any_of(node->blocks(), Raises)) mixer = nullptr;
    if (is_loop && mixer == nullptr) mixer = FirstMixerOf(node->blocks()[0]->outputs());
    for (const jit::Block* block : node->blocks()) {
      Visit(block, mixer != nullptr ? mixer : deciding);
      for (const jit::Value* carried : block->inputs()) Mix(carried, mixer);
      for (size_t i = 0; i < node->outputs().size(); ++i)
        Mix(node->outputs()[i], mixer != nullptr || is_loop ? mixer : MixerOf(block->outputs()[i]));
    }
  }

  const Aliases& aliases_;
  absl::flat_hash_set<const jit::Value*> from_inputs_;
  absl::flat_hash_map<const jit::Value*, const jit::Node*> mixers_;
  bool has_changed_ = false;
};

}  // namespace

std::string OperatorThatMixesRows(jit::Graph& graph, const Aliases& aliases) {
  if (std::ranges::none_of(NodesIn(graph.block()), SumsUpATensor)) return "";
  Flow flow(aliases);
  for (const jit::Value* input : graph.inputs()) {
    if (!input->type()->is_module()) flow.AddInput(input);
  }
  while (flow.TakeChanged()) flow.Visit(graph.block(), nullptr);
  for (const jit::Value* output : graph.outputs()) {
    if (const jit::Node* mixer = flow.MixerOf(output)) return mixer->kind().toQualString();
  }
  return "";
}

}  // namespace torchd
