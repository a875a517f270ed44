#include "core/module/graph/rounding.h"

#include <algorithm>
#include <array>

#include "ATen/ops/scalar_tensor.h"

#include "core/module/graph/aliases.h"
#include "core/module/graph/nodes.h"
#include "core/module/graph/own_operators.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// clang-format off
constexpr auto kKeepErrorsSmall = std::to_array<std::string_view>({
    "__interpolate", "_convolution", "_convolution_mode", "abs", "adaptive_avg_pool2d",
    "adaptive_max_pool2d", "add", "add_", "addmm", "amax", "avg_pool2d", "bmm", "cat", "clone",
    "concat", "constant_pad_nd", "contiguous", "conv1d", "conv2d", "conv_transpose1d",
    "conv_transpose2d", "convolution", "dim", "elu", "elu_", "flatten", "gelu", "hardsigmoid",
    "hardsigmoid_", "hardswish", "hardswish_", "hardtanh", "hardtanh_", "leaky_relu",
    "leaky_relu_", "linear", "log_softmax", "matmul", "max_pool2d", "mean", "mish", "mul",
    "mul_", "neg", "pad", "pixel_shuffle", "prelu", "relu", "relu6", "relu6_", "relu_",
    "reshape", "reshape_as", "sigmoid", "sigmoid_", "silu", "silu_", "size", "softmax", "stack",
    "sub", "sub_", "sum", "tanh", "tanh_", "upsample_bilinear2d", "upsample_nearest2d"});
// clang-format on

// Multiplies by a huge constant, or divides by a tiny one.
bool Magnifies(const jit::Node* node) {
  constexpr double kMaxGain = 1000;
  const bool divides = node->kind() == c10::aten::div;
  return MayMagnify(node) && std::ranges::any_of(node->inputs(), [&](const jit::Value* input) {
           const c10::IValue value = ConstantOrNone(input);
           if (!value.isScalar() && (!value.isTensor() || value.toTensor().numel() == 0))
             return false;
           const at::Tensor sizes =
               (value.isTensor() ? value.toTensor() : at::scalar_tensor(value.toScalar()))
                   .to(at::kDouble)
                   .abs();
           return (divides ? sizes.reciprocal() : sizes).max().item<double>() > kMaxGain;
         });
}

}  // namespace

bool MayMagnify(const jit::Node* node) {
  return node->kind() == c10::aten::div || node->kind() == c10::aten::mul ||
         node->kind() == c10::aten::mul_;
}

absl::flat_hash_set<const jit::Node*> NodesThatMayRound(jit::Graph& graph) {
  const std::vector<jit::Node*> nodes = NodesIn(graph.block());
  // Constants, and tensors computed from constants or sizes, as a trace's shape arithmetic is.
  absl::flat_hash_set<const jit::Value*> exact_tensors;
  const auto is_exact = [&](const jit::Value* value) {
    return !HoldsTensors(value) || exact_tensors.contains(value);
  };
  const auto is_harmless = [&](const jit::Node* node) {
    const std::vector<const jit::Value*> written = TensorsWrittenBy(node);
    if (std::ranges::any_of(written, is_exact)) return false;
    if (node->kind() == c10::aten::batch_norm)
      return jit::constant_as<bool>(node->input(5)) == false;
    if (Magnifies(node)) return false;
    if (node->kind() == c10::aten::div)
      return node->inputs().size() == 2 && is_exact(node->input(1));
    if (node->kind().is_prim()) return node->kind() != c10::prim::tolist && written.empty();
    return IsOneOf(node, kKeepErrorsSmall) || OnlyChangesLayout(node) ||
           (SharingOf(node) == Sharing::kAlways && written.empty() && !node->outputs().empty() &&
            std::ranges::all_of(node->outputs(), HoldsTensors));
  };
  const jit::Node* last_sensitive = nullptr;
  for (const jit::Node* node : nodes) {
    if (node->blocks().empty() && std::ranges::all_of(node->inputs(), is_exact)) {
      // An empty list may yet be filled.
      for (const jit::Value* output : node->outputs()) {
        if (IsTensor(output)) exact_tensors.insert(output);
      }
    } else if (!is_harmless(node)) {
      last_sensitive = node;
    }
  }
  absl::flat_hash_set<const jit::Node*> may_round;
  for (const jit::Node* node : nodes) {
    if (last_sensitive == nullptr || !MayRunAfter(last_sensitive, node)) may_round.insert(node);
  }
  return may_round;
}

}  // namespace torchd
