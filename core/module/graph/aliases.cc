#include "core/module/graph/aliases.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ATen/core/dispatch/Dispatcher.h"
#include "absl/strings/match.h"

#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// An operator with its own kernel obeys its schema, except for the few that SharingOf names. A
// composite operator may not, so this lists the composites known to return new tensors.
// clang-format off
constexpr auto kComposedAndFresh = std::to_array<std::string_view>({
    "__and__", "__interpolate", "__or__", "__xor__", "_convolution_mode", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "argsort", "avg_pool1d", "batch_norm",
    "bilinear", "clip", "concat", "concatenate", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "dstack", "embedding_bag",
    "grid_sampler", "group_norm", "gru", "hstack", "instance_norm", "isfinite", "layer_norm",
    "linear", "log_softmax", "lstm", "matmul", "max", "max_pool1d", "max_pool2d", "max_pool3d",
    "min", "multiply", "one_hot", "outer", "pad", "prelu", "relu6", "repeat_interleave",
    "rms_norm", "scaled_dot_product_attention", "selu", "softmax", "square", "std", "tensordot",
    "tile", "true_divide", "upsample_bicubic2d", "upsample_bilinear2d", "upsample_nearest2d",
    "var", "vstack", "where"});

constexpr auto kAlwaysViews = std::to_array<std::string_view>({
    "alias", "broadcast_to", "chunk", "detach", "diagonal", "dsplit", "expand", "expand_as",
    "hsplit", "moveaxis", "movedim", "mT", "narrow", "numpy_T", "permute", "select", "slice",
    "split", "split_with_sizes", "squeeze", "swapaxes", "swapdims", "t", "tensor_split",
    "transpose", "unbind", "unflatten", "unfold", "unsqueeze", "vsplit"});
// clang-format on

bool IsAnnotated(const c10::Argument& argument) { return argument.alias_info() != nullptr; }

bool IsWrittenArgument(const c10::Argument& argument) {
  const c10::AliasInfo* info = argument.alias_info();
  return info != nullptr &&
         (info->isWrite() || std::ranges::any_of(info->containedTypes(), &c10::AliasInfo::isWrite));
}

bool WritesToTensors(const jit::Node* node) { return !TensorsWrittenBy(node).empty(); }

// A fork, or a call that could not be inlined.
bool RunsOtherCodeThatMayWrite(const jit::Node* node) {
  if (node->hasAttribute(c10::attr::Subgraph))
    return std::ranges::any_of(NodesIn(node->g(c10::attr::Subgraph)->block()), WritesToTensors);
  return node->kind() == c10::prim::CallMethod || node->kind() == c10::prim::CallFunction;
}

// The operands of a concatenation, say, have nothing to do with each other.
bool IsListToCopyFrom(const jit::Node* node) {
  return node->kind() == c10::prim::ListConstruct &&
         std::ranges::all_of(node->output()->uses(), [](const jit::Use& use) {
           return SharingOf(use.user) == Sharing::kNever && !WritesToTensors(use.user);
         });
}

}  // namespace

Sharing SharingOf(const jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema == nullptr || node->kind().is_prim() || schema->is_mutable() ||
      IsOneOf(node, kAlwaysViews))
    return Sharing::kAlways;
  if (IsOneOf(node, kComposedAndFresh) && std::ranges::all_of(node->outputs(), IsTensor))
    return Sharing::kNever;
  // With one operand, it may only permute.
  if (node->kind() == c10::aten::einsum &&
      node->input(1)->node()->kind() == c10::prim::ListConstruct &&
      node->input(1)->node()->inputs().size() > 1)
    return Sharing::kNever;
  const std::optional<c10::OperatorHandle> dispatched = DispatchedAs(node);
  if (!dispatched && std::ranges::none_of(node->inputs(), IsTensor)) return Sharing::kAlways;
  if (std::ranges::any_of(schema->returns(), IsAnnotated)) return Sharing::kByLayout;
  const bool keeps_to_schema =
      node->kind().is_aten() && dispatched && !absl::StrContains(schema->name(), "unsafe") &&
      !absl::StrContains(schema->name(), "lift") && schema->name() != "aten::dequantize" &&
      !dispatched->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  return keeps_to_schema ? Sharing::kNever : Sharing::kUndeclared;
}

std::vector<const jit::Value*> TensorsWrittenBy(const jit::Node* node) {
  std::vector<const jit::Value*> written;
  const bool writes_to_any = RunsOtherCodeThatMayWrite(node);
  const bool updates = UpdatesRunningStatistics(node);
  if (!writes_to_any && !updates && !WritesToAnArgument(node)) return written;
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    const jit::Value* const input = node->inputs()[i];
    if (!HoldsTensors(input)) continue;
    const auto is_written = [&] {
      const c10::Argument& argument = node->schema().arguments().at(i);
      // Appending to a list writes to none of its tensors.
      return (updates && argument.name().starts_with("running_")) ||
             (IsWrittenArgument(argument) && (IsTensor(input) || DispatchedAs(node)));
    };
    if (writes_to_any || is_written()) written.push_back(input);
  }
  return written;
}

Aliases::Aliases(jit::Graph& graph) {
  const std::vector<jit::Node*> nodes = NodesIn(graph.block());
  for (const jit::Node* node : nodes) {
    const bool branches = node->kind() == c10::prim::If || node->kind() == c10::prim::Loop;
    branches ? JoinThroughBlocks(node) : JoinThroughOperator(node);
  }
  for (const jit::Node* node : nodes) {
    for (const jit::Value* value : TensorsWrittenBy(node))
      writers_[FamilyOf(value)].push_back(node);
  }
}

const jit::Value* Aliases::FamilyOf(const jit::Value* value) const {
  const jit::Value* root = value;
  while (parents_.contains(root)) root = parents_[root];
  while (value != root) value = std::exchange(parents_[value], root);
  return root;
}

bool Aliases::IsWritten(const jit::Value* value) const {
  return writers_.contains(FamilyOf(value));
}

bool Aliases::WritesAfter(Sharing sharing) const {
  const auto is_written_later = [&](const Use& shared) {
    const auto writers = writers_.find(FamilyOf(shared.value));
    return writers != writers_.end() &&
           std::ranges::any_of(writers->second, [&](const jit::Node* writer) {
             return MayRunAfter(writer, shared.node);
           });
  };
  const auto sharers = sharers_.find(sharing);
  return sharers != sharers_.end() && std::ranges::any_of(sharers->second, is_written_later);
}

void Aliases::Join(const jit::Value* a, const jit::Value* b) {
  if (!HoldsTensors(a) || !HoldsTensors(b)) return;
  a = FamilyOf(a);
  b = FamilyOf(b);
  if (a != b) parents_[a] = b;
}

// The values that a branch gives, or that a loop carries, come last in each of these lists.
void Aliases::JoinThroughBlocks(const jit::Node* node) {
  const size_t count = node->outputs().size();
  const auto join_last = [&](at::ArrayRef<const jit::Value*> values) {
    for (size_t i = 0; i < count; ++i) Join(node->outputs()[i], values[values.size() - count + i]);
  };
  for (const jit::Block* block : node->blocks()) join_last(block->outputs());
  if (node->kind() != c10::prim::Loop) return;
  join_last(node->inputs());
  join_last(node->blocks()[0]->inputs());
}

void Aliases::JoinThroughOperator(const jit::Node* node) {
  const Sharing sharing = SharingOf(node);
  const bool gives_tensors = std::ranges::any_of(node->outputs(), HoldsTensors);
  const bool stores = node->kind() == c10::prim::SetAttr || WritesToAnArgument(node);
  if (sharing == Sharing::kNever || (!gives_tensors && !stores) || IsListToCopyFrom(node)) return;
  // set_ and set_data give their first argument the memory of another, and do not say so.
  const bool says_which = sharing != Sharing::kUndeclared && node->kind().is_aten() &&
                          DispatchedAs(node) && !node->schema().name().starts_with("aten::set_");
  std::vector<const jit::Value*> shared(node->outputs().begin(), node->outputs().end());
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    if (!says_which || IsAnnotated(node->schema().arguments().at(i)))
      shared.push_back(node->inputs()[i]);
  }
  std::erase_if(shared, std::not_fn(HoldsTensors));
  for (const jit::Value* value : shared) Join(value, shared[0]);
  if (!shared.empty()) sharers_[sharing].push_back({node, shared[0]});
}

}  // namespace torchd
