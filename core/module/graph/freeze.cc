#include "core/module/graph/freeze.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "torch/csrc/jit/api/function_impl.h"
#include "torch/csrc/jit/ir/alias_analysis.h"
#include "torch/csrc/jit/ir/constants.h"
#include "torch/csrc/jit/passes/constant_propagation.h"
#include "torch/csrc/jit/passes/dead_code_elimination.h"
#include "torch/csrc/jit/passes/inliner.h"
#include "torch/csrc/jit/passes/peephole.h"

#include "core/module/graph/aliases.h"
#include "core/module/graph/decompose.h"
#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

constexpr std::string_view kWritesToItself = "it writes to its own state, or may";

bool IsScalarAttribute(const c10::IValue& value) {
  if (value.isTuple()) return std::ranges::all_of(value.toTupleRef().elements(), IsScalarAttribute);
  return value.isNone() || value.isBool() || value.isInt() || value.isDouble() ||
         value.isString() || value.isDevice();
}

// A scripted LSTM or GRU keeps its weights in a list.
bool AreRecurrentWeights(const c10::IValue& value, const jit::Value* holder) {
  return value.isTensorList() && std::ranges::all_of(holder->uses(), [](const jit::Use& use) {
           return use.user->kind() == c10::aten::lstm || use.user->kind() == c10::aten::gru;
         });
}

bool IsInactiveDropout(jit::Node* node) {
  const std::string_view kind = node->kind().toQualString();
  return kind.starts_with("aten::") && absl::StrContains(kind, "dropout") &&
         node->inputs().size() == 3 && node->outputs().size() == 1 &&
         jit::constant_as<bool>(node->input(2)) == false;
}

void RemoveInactiveDropouts(jit::Graph& graph) {
  for (jit::Node* node : NodesIn(graph.block())) {
    if (!IsInactiveDropout(node)) continue;
    node->output()->replaceAllUsesWith(node->input(0));
    node->destroy();
  }
}

// LibTorch's passes remove a write that nothing reads later in the same run, though the next run of
// a stream would read it. They keep a write to what is returned.
void ReturnWrittenConstants(jit::Graph& graph) {
  std::vector<jit::Value*> written;
  const Aliases aliases(graph);
  for (jit::Node* node : graph.nodes()) {
    if (node->kind() == c10::prim::Constant && aliases.IsWritten(node->output()))
      written.push_back(node->output());
  }
  for (jit::Value* value : written) graph.registerOutput(value);
}

StorageSet StoragesOfConstant(jit::Node* node) {
  StorageSet storages;
  if (node->kind() == c10::prim::Constant) AddStorages(ConstantOrNone(node->output()), storages);
  return storages;
}

}  // namespace

void AddStorages(const c10::IValue& value, StorageSet& storages) {
  if (value.isObject()) return;
  value.visit([&](const c10::IValue& part) {
    if (part.isTensor() && part.toTensor().has_storage())
      storages.insert(part.toTensor().storage().unsafeGetStorageImpl());
    return part.isObject();
  });
}

absl::Status FrozenMethod::Freeze(jit::Function& method, const c10::IValue& module) {
  graph_ = jit::toGraphFunction(method).graph()->copy();
  jit::Inline(*graph_);
  for (jit::Node* node : NodesIn(graph_->block())) in_code_.merge(StoragesOfConstant(node));
  ABSL_RETURN_IF_ERROR(ReadAttributes(module));
  const size_t results = graph_->outputs().size();
  ReturnWrittenConstants(*graph_);
  // Resolve branches first, as dead ones may write: batch norm counts its batches in train mode.
  jit::ConstantPropagationImmutableTypes(graph_);
  RemoveInactiveDropouts(*graph_);
  // LibTorch's other passes could mistake a tensor with hidden writes for a constant.
  has_hidden_writes_ = Aliases(*graph_).WritesAfter(Sharing::kUndeclared);
  if (!has_hidden_writes_) {
    do {
      jit::PeepholeOptimize(graph_, /*disable_shape_peepholes=*/true);
      jit::ConstantPropagation(graph_, /*ignore_custom_classes=*/true);
    } while (DecomposeBlocks(*graph_));
    RemoveInactiveDropouts(*graph_);
  }
  ABSL_RETURN_IF_ERROR(CheckOnlyReads());
  while (graph_->outputs().size() > results) graph_->eraseOutput(results);
  RemoveDeadCode();
  return graph_->inputs()[0]->hasUses()
             ? Unimplemented("it forks, or chooses its submodules as it runs")
             : absl::OkStatus();
}

absl::Status FrozenMethod::ReadAttributes(const c10::IValue& module) {
  absl::flat_hash_map<const jit::Value*, c10::IValue> modules = {{graph_->inputs()[0], module}};
  absl::flat_hash_map<const void*, jit::Value*> made;
  const jit::WithInsertPoint at_start(graph_->nodes().front());
  std::vector<jit::Node*> replaced;
  for (jit::Node* node : NodesIn(graph_->block())) {
    if ((node->kind() == c10::prim::Enter &&
         absl::StrContains(node->input(0)->type()->repr_str(), "autocast")) ||
        node->kind() == c10::Symbol::fromQualString("torchd::autocast"))
      return Unimplemented("it uses autocast");
    if (node->kind() != c10::prim::GetAttr || !modules.contains(node->input())) continue;
    const c10::IValue value =
        modules[node->input()].toObjectRef().getAttr(node->s(c10::attr::name));
    if (value.isModule()) {
      modules[node->output()] = value;
      continue;
    }
    if (AreRecurrentWeights(value, node->output())) {
      c10::List<at::Tensor> weights;
      for (const at::Tensor& weight : value.toTensorVector()) weights.push_back(weight.detach());
      node->output()->replaceAllUsesWith(graph_->insertConstant(weights));
      replaced.push_back(node);
      continue;
    }
    jit::Value* own = nullptr;
    jit::Value*& known = IsScalarAttribute(value) || !(value.isTensor() || value.isPtrType())
                             ? own
                             : made[value.internalToPointer()];
    if (known == nullptr && (value.isTensor() || IsScalarAttribute(value))) {
      known = graph_->insertConstant(value.isTensor() ? value.toTensor().detach() : value);
    } else if (known == nullptr) {
      containers_.push_back(value);
      known = container_inputs_.emplace_back(graph_->addInput()->setType(node->output()->type()));
    }
    node->output()->replaceAllUsesWith(known);
    replaced.push_back(node);
  }
  for (jit::Node* node : replaced) node->destroy();
  return absl::OkStatus();
}

absl::Status FrozenMethod::CheckOnlyReads() const {
  const jit::AliasDb declared(graph_);
  const Aliases possible(*graph_);
  const auto is_written = [&](const jit::Value* value) {
    return declared.hasWriters(value) || (has_hidden_writes_ && possible.IsWritten(value));
  };
  if (std::ranges::any_of(container_inputs_, is_written)) return Unimplemented(kWritesToItself);
  // For a constant, either analysis can rule a write out. LibTorch's analysis takes all the tensors
  // in tuples for one.
  for (jit::Node* node : NodesIn(graph_->block())) {
    if ((node->kind() == c10::prim::SetAttr && node->input(0)->type()->is_module()) ||
        UpdatesRunningStatistics(node) ||
        (node->kind() == c10::prim::Constant && possible.IsWritten(node->output()) &&
         is_written(node->output())))
      return Unimplemented(kWritesToItself);
  }
  return absl::OkStatus();
}

// LibTorch's own pass would also remove a hidden write, as nothing seems to read its result.
void FrozenMethod::RemoveDeadCode() {
  has_hidden_writes_ ? RemoveUnusedConstants(*graph_) : jit::EliminateDeadCode(graph_);
}

c10::IValue FrozenMethod::TakeState(size_t index) {
  RemoveDeadCode();
  std::vector<c10::IValue> state = std::move(containers_);
  std::vector<jit::Value*> holders = container_inputs_;
  const auto is_in_code = [&](const c10::StorageImpl* storage) {
    return in_code_.contains(storage);
  };
  for (jit::Node* node : NodesIn(graph_->block())) {
    const StorageSet storages = StoragesOfConstant(node);
    if (std::ranges::all_of(storages, is_in_code)) continue;
    const c10::IValue value = *jit::toIValue(node->output());
    // Other versions may be running on the code's own constants, so copy those; do not share them.
    state.push_back(std::ranges::any_of(storages, is_in_code) ? value.deepcopy() : value);
    holders.push_back(node->output());
  }
  std::vector<c10::TypePtr> types;
  types.reserve(holders.size());
  for (const jit::Value* holder : holders) types.push_back(c10::unshapedType(holder->type()));
  const c10::TypePtr type = c10::TupleType::create(std::move(types));
  jit::Value* const all = graph_->inputs()[0]->setType(
      c10::TupleType::create(std::vector<c10::TypePtr>(index + 1, type)));
  const jit::WithInsertPoint at_start(graph_->nodes().front());
  jit::Value* const position = graph_->insertConstant(static_cast<int64_t>(index));
  jit::Node* const own = graph_->insertNode(graph_->createTupleIndex(all, position, type));
  jit::Node* const members = graph_->insertNode(graph_->createTupleUnpack(own->output()));
  for (size_t i = 0; i < holders.size(); ++i) {
    holders[i]->replaceAllUsesWith(members->output(i));
    if (i >= container_inputs_.size()) holders[i]->node()->destroy();
  }
  for (size_t i = 0; i < container_inputs_.size(); ++i)
    graph_->eraseInput(graph_->inputs().size() - 1);
  return c10::ivalue::Tuple::create(std::move(state));
}

}  // namespace torchd
