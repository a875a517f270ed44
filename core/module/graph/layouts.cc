#include "core/module/graph/layouts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/match.h"

#include "core/module/graph/aliases.h"
#include "core/module/graph/nodes.h"
#include "core/module/graph/own_operators.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// These operators, and pointwise ones, give the same values for any input layout, up to rounding.
// clang-format off
constexpr auto kTakeAnyLayout = std::to_array<std::string_view>({
    "__interpolate", "__is__", "__isnot__", "_convolution", "_convolution_mode",
    "adaptive_avg_pool2d", "add", "add_", "addmm", "avg_pool2d", "bmm", "Bool", "cat",
    "clone", "concat", "concatenate", "constant_pad_nd", "contiguous", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "convolution", "copy_", "dim", "dropout", "dropout_",
    "dstack", "einsum", "empty_like", "feature_dropout", "fill_", "flatten", "Float", "format",
    "full_like", "gelu", "gelu_", "gru", "hardsigmoid", "hardsigmoid_",
    "hardswish", "hardswish_", "hardtanh", "hardtanh_", "hstack", "index", "index_put_", "Int",
    "IntImplicit", "is_floating_point", "item", "layer_norm", "leaky_relu", "leaky_relu_", "len",
    "linear", "lstm", "masked_fill", "masked_fill_", "matmul", "max_pool2d", "mean", "meshgrid",
    "mul_", "new_full", "new_ones", "new_zeros", "numel", "ones_like", "pad", "prelu", "ravel",
    "relu6", "relu6_", "relu_", "repeat", "reshape", "reshape_as", "rms_norm", "roll",
    "ScalarImplicit", "scaled_dot_product_attention", "silu_", "size", "softmax", "stack", "sum",
    "to", "type_as", "upsample_bilinear2d", "upsample_nearest2d", "view_as", "vstack", "zero_",
    "zeros_like"});
// clang-format on

// Such as 2.05. If that exactly doubles a side, each layout's kernel picks other pixels.
bool MayResizeByFraction(const jit::Node* node) {
  const std::string_view name = node->kind().toUnqualString();
  const auto may_be_fraction = [](const jit::Value* input) {
    const std::optional<c10::IValue> value = jit::toIValue(input);
    if (!value) return absl::StrContains(input->type()->repr_str(), "float");
    if (value->isDouble()) return std::fmod(value->toDouble(), 1) != 0;
    return value->isDoubleList() && std::ranges::any_of(value->toDoubleVector(), [](double scale) {
             return std::fmod(scale, 1) != 0;
           });
  };
  return (name == "__interpolate" || name == "upsample_nearest2d") &&
         std::ranges::any_of(node->inputs(), may_be_fraction);
}

bool TakesAnyLayout(const jit::Node* node) {
  if (node->kind().is_prim() || std::ranges::none_of(node->inputs(), HoldsTensors)) return true;
  // Another library's operator may assume a layout.
  if (!node->kind().is_aten() || node->maybeSchema() == nullptr) return false;
  if (node->kind() == c10::aten::view) return node->input(1)->type() != c10::IntType::get();
  // In train mode, batch norm's channels-last kernel loses the variance of a nearly flat image.
  if (node->kind() == c10::aten::batch_norm) return jit::constant_as<bool>(node->input(5)) == false;
  if (IsGroupNorm(node)) return true;
  if (MayResizeByFraction(node)) return false;
  const bool only_shares = SharingOf(node) == Sharing::kAlways && TensorsWrittenBy(node).empty();
  return only_shares || IsOneOf(node, kTakeAnyLayout) || IsPointwise(node);
}

// Whether the node only computes new tensors from its inputs' values, so it may be given copies.
bool TakesCopies(const jit::Node* node) {
  const Sharing sharing = SharingOf(node);
  const auto is_container = [](const jit::Value* value) {
    return HoldsTensors(value) && !IsTensor(value);
  };
  return node->kind().is_aten() &&
         (sharing == Sharing::kNever || sharing == Sharing::kUndeclared) &&
         !absl::StrContains(node->kind().toUnqualString(), "strided") &&
         TensorsWrittenBy(node).empty() && std::ranges::all_of(node->outputs(), HoldsTensors) &&
         std::ranges::none_of(node->inputs(), is_container);
}

}  // namespace

bool MakeIndifferentToLayouts(const std::shared_ptr<jit::Graph>& graph) {
  std::vector<jit::Node*> others = NodesIn(graph->block());
  std::erase_if(others, TakesAnyLayout);
  const Aliases aliases(*graph);
  if (!std::ranges::all_of(others, TakesCopies) || aliases.WritesAfter(Sharing::kByLayout) ||
      aliases.WritesAfter(Sharing::kUndeclared))
    return false;
  KeepChannelsLast(*graph);
  for (jit::Node* node : others) {
    const jit::WithInsertPoint here(node);
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      jit::Value* const input = node->input(i);
      if (IsTensor(input) && input->node()->kind() != c10::prim::Constant)
        node->replaceInput(i, graph->insert(c10::aten::contiguous, {input}));
    }
  }
  for (jit::Node* node : NodesIn(graph->block())) {
    if (node->kind() != c10::aten::view && node->kind() != c10::aten::view_as) continue;
    node->replaceWithNewSymbol(node->kind() == c10::aten::view ? c10::aten::reshape
                                                               : c10::aten::reshape_as);
    node->destroy();
  }
  UseOwnGroupNorms(*graph);
  return true;
}

}  // namespace torchd
