#include "core/module/graph/row_mixing.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

#include "core/module/graph/nodes.h"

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

constexpr auto kIgnoreValues = std::to_array<std::string_view>({
    "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like"});

// The result's first dimension runs over the rows, if the first argument's does.
constexpr auto kKeepRows = std::to_array<std::string_view>({
    "clone", "contiguous", "detach", "flatten", "reshape", "slice", "to", "type_as", "view"});
// clang-format on

bool IsReduction(const jit::Node* node) {
  return IsOneOf(node, kReductions) && node->maybeSchema() != nullptr &&
         !node->schema().argumentIndexWithName("other");
}

// Empty if the node reduces all dimensions. A dimension known only at run time is -1.
std::vector<int64_t> ReducedDimensions(const jit::Node* node) {
  const std::optional<int> index = node->schema().argumentIndexWithName("dim");
  if (!index || node->input(*index)->mustBeNone()) return {};
  const jit::Value* dim = node->input(*index);
  if (const c10::IValue constant = ConstantOrNone(dim); constant.isIntList())
    return constant.toIntVector();
  if (dim->node()->kind() != c10::prim::ListConstruct)
    return {jit::constant_as<int64_t>(dim).value_or(-1)};
  std::vector<int64_t> dims;
  for (const jit::Value* each : dim->node()->inputs())
    dims.push_back(jit::constant_as<int64_t>(each).value_or(-1));
  return dims;
}

// PyTorch's transformer layers compare their mask with a causal one, only to pick a kernel.
bool OnlyPicksAKernel(const jit::Node* node) {
  return node->callstack() &&
         std::ranges::any_of((*node->callstack())->vec(), [](const auto& call) {
           const jit::Function* function = std::get<0>(call);
           return function != nullptr && function->name() == "_detect_is_causal_mask";
         });
}

// The operators that reduce a whole tensor, or a dimension that is known to hold the rows.
absl::flat_hash_set<const jit::Node*> RowReductionsIn(jit::Graph& graph) {
  absl::flat_hash_set<const jit::Value*> with_rows(graph.inputs().begin(), graph.inputs().end());
  const auto has_rows = [&](const jit::Value* value) {
    return IsTensor(value) && with_rows.contains(value);
  };
  const auto adds_no_dimension = [&](const jit::Value* value) {
    const std::optional<at::Tensor> constant =
        IsTensor(value) ? jit::constant_as<at::Tensor>(value) : std::nullopt;
    return !IsTensor(value) || has_rows(value) || (constant && constant->dim() == 0);
  };
  absl::flat_hash_set<const jit::Node*> reductions;
  bool has_packed = false;
  for (const jit::Node* node : NodesIn(graph.block())) {
    // A recurrent layer reads the number of rows from a packed sequence's tensor of sizes.
    has_packed |= node->kind() == c10::aten::_pack_padded_sequence;
    if (has_packed && node->kind() == c10::aten::IntImplicit) continue;
    if (node->inputs().empty() || OnlyPicksAKernel(node)) continue;
    if (IsOneOf(node, kReadValues) || node->kind() == c10::prim::tolist) reductions.insert(node);
    bool keeps_rows = (IsReduction(node) || IsOneOf(node, kKeepRows)) && has_rows(node->input(0));
    if (IsReduction(node)) {
      const std::vector<int64_t> dims = ReducedDimensions(node);
      if (dims.empty() || (keeps_rows && std::ranges::count(dims, 0) > 0)) reductions.insert(node);
    } else if (IsPointwise(node)) {
      keeps_rows = std::ranges::any_of(node->inputs(), has_rows) &&
                   std::ranges::all_of(node->inputs(), adds_no_dimension);
    }
    if (keeps_rows) with_rows.insert(node->outputs().begin(), node->outputs().end());
  }
  return reductions;
}

bool Raises(const jit::Block* block) {
  const auto is_raise = [](const jit::Node* node) {
    return node->kind() == c10::prim::RaiseException;
  };
  return std::any_of(block->nodes().begin(), block->nodes().end(), is_raise);
}

// Tracks which values depend on the inputs, and on all their rows. Aliases are tracked together.
class Flow {
 public:
  Flow(const Aliases& aliases, absl::flat_hash_set<const jit::Node*> reductions)
      : aliases_(aliases), reductions_(std::move(reductions)) {}

  void AddInput(const jit::Value* value) {
    if (HoldsTensors(value)) has_changed_ |= from_inputs_.insert(aliases_.FamilyOf(value)).second;
  }

  // The operator by which the value depends on all rows; null if it does not.
  const jit::Node* MixerOf(const jit::Value* value) const {
    const auto found = mixers_.find(aliases_.FamilyOf(value));
    return found != mixers_.end() ? found->second : nullptr;
  }

  // `deciding` is MixerOf the condition under which the block runs, or null.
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
    const bool sees_inputs = !IsOneOf(node, kIgnoreValues) &&
                             std::ranges::any_of(node->inputs(), [&](const jit::Value* input) {
                               return from_inputs_.contains(aliases_.FamilyOf(input));
                             });
    const jit::Node* mixer = FirstMixerOf(node->inputs());
    if (mixer == nullptr && sees_inputs && reductions_.contains(node)) mixer = node;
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
  const absl::flat_hash_set<const jit::Node*> reductions_;
  absl::flat_hash_set<const jit::Value*> from_inputs_;
  absl::flat_hash_map<const jit::Value*, const jit::Node*> mixers_;
  bool has_changed_ = false;
};

}  // namespace

std::string OperatorThatMixesRows(jit::Graph& graph, const Aliases& aliases) {
  absl::flat_hash_set<const jit::Node*> reductions = RowReductionsIn(graph);
  if (reductions.empty()) return "";
  Flow flow(aliases, std::move(reductions));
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
