#include "core/module/graph/packing.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "torch/csrc/jit/ir/constants.h"

#include "core/module/graph/fusion.h"
#include "core/module/graph/layouts.h"
#include "core/module/graph/nodes.h"
#include "core/module/graph/packed_nodes.h"
#include "core/module/graph/rounding.h"

namespace torchd {
namespace {

namespace aten = c10::aten;
namespace jit = torch::jit;

// A node whose weights are constants.
struct FoundLayer {
  jit::Node* node;
  size_t input;  // the index of the node's non-constant input
  std::variant<LinearLayer, ConvolutionLayer> layer;

  const at::Tensor& weight() const {
    return std::visit([](const auto& any) -> const at::Tensor& { return any.weight; }, layer);
  }
};

// These return false unless the argument is a constant of the type. None is an undefined tensor.
bool ReadConstant(jit::Value* argument, at::Tensor& tensor) {
  const std::optional<c10::IValue> value = jit::toIValue(argument);
  if (value && value->isTensor()) tensor = value->toTensor();
  return value && (value->isTensor() || value->isNone());
}

std::optional<FoundLayer> AsLinear(jit::Node* node) {
  LinearLayer layer;
  const size_t count = node->inputs().size();
  if (node->kind() == aten::linear && count == 3 && ReadConstant(node->input(1), layer.weight) &&
      ReadConstant(node->input(2), layer.bias) && CanPack(layer))
    return FoundLayer{node, 0, layer};
  const bool adds = node->kind() == aten::addmm && count == 5 && IsConstantOne(node->input(3)) &&
                    IsConstantOne(node->input(4)) && ReadConstant(node->input(0), layer.bias);
  const bool multiplies = (node->kind() == aten::matmul || node->kind() == aten::mm) && count == 2;
  const size_t input = adds ? 1 : 0;
  if (!(adds || multiplies) || !ReadConstant(node->input(input + 1), layer.weight) ||
      !layer.weight.defined() || layer.weight.dim() != 2)
    return std::nullopt;
  layer.weight = layer.weight.t();
  return CanPack(layer) ? std::optional(FoundLayer{node, input, layer}) : std::nullopt;
}

// A list has one number for every dimension, or one for them all.
bool ReadConstant(const c10::IValue& value, int64_t dimensions, int64_t& of_depth,
                  ConvolutionLayer::Pair& pair) {
  if (!value.isIntList()) return false;
  std::vector<int64_t> list = value.toIntVector();
  if (list.size() == 1) list.resize(dimensions, list[0]);
  if (std::ssize(list) != dimensions) return false;
  if (dimensions == 3) of_depth = list[0];
  if (dimensions >= 2) pair[0] = list[dimensions - 2];
  pair[1] = list.back();
  return true;
}

// `padding` is "same" or "valid".
bool PadAsNamed(const c10::IValue& padding, ConvolutionLayer& layer) {
  if (padding != c10::IValue("same")) return padding == c10::IValue("valid");
  if (layer.weight.dim() == 5) {
    const int64_t total = layer.depth.dilation * (layer.weight.size(2) - 1);
    layer.depth.padding = total / 2;
    if (total % 2 != 0 || layer.depth.stride != 1) return false;
  }
  for (int64_t axis = layer.weight.dim() == 3 ? 1 : 0; axis < 2; ++axis) {
    const int64_t total = layer.dilation[axis] * (layer.weight.size(axis - 2) - 1);
    layer.padding[axis] = total / 2;
    layer.extra[axis] = total % 2;
  }
  return std::ranges::max(layer.stride) == 1;
}

// A trace records every convolution as _convolution, and a decomposed program as convolution.
std::optional<FoundLayer> AsConvolution(jit::Node* node) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"_convolution", "_convolution_mode", "convolution", "conv1d",
                                       "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"});
  ConvolutionLayer layer;
  if (!IsOneOf(node, kNames) || node->maybeSchema() == nullptr || WritesToAnArgument(node) ||
      !ReadConstant(node->input(1), layer.weight) || !ReadConstant(node->input(2), layer.bias) ||
      !layer.weight.defined())
    return std::nullopt;
  const std::string_view name = node->kind().toUnqualString();
  const int64_t dimensions = layer.weight.dim() - 2;
  const auto argument = [&](std::string_view key) { return ConstantArgument(node, key); };
  if (dimensions < 1 || dimensions > 3 ||
      (name.ends_with('d') && !name.ends_with(absl::StrCat(dimensions, "d"))) ||
      !argument("groups").isInt() ||
      (name.ends_with("convolution") && !argument("transposed").isBool()))
    return std::nullopt;
  layer.groups = argument("groups").toInt();
  layer.is_transposed = name.starts_with("conv_transpose") || IsTrue(argument("transposed"));
  int64_t unused = 0;
  const bool is_known =
      ReadConstant(argument("stride"), dimensions, layer.depth.stride, layer.stride) &&
      ReadConstant(argument("dilation"), dimensions, layer.depth.dilation, layer.dilation) &&
      (ReadConstant(argument("padding"), dimensions, layer.depth.padding, layer.padding) ||
       PadAsNamed(argument("padding"), layer)) &&
      (!layer.is_transposed ||
       ReadConstant(argument("output_padding"), dimensions, unused, layer.extra));
  return is_known && CanPack(layer) ? std::optional(FoundLayer{node, 0, layer}) : std::nullopt;
}

// An LSTM or a GRU whose weights are constants.
struct FoundRecurrence {
  jit::Node* node;
  std::vector<LinearLayer> layers;  // in the order of Recurrence::layers
};

std::optional<FoundRecurrence> AsRecurrence(jit::Node* node) {
  if ((node->kind() != aten::lstm && node->kind() != aten::gru) || node->maybeSchema() == nullptr)
    return std::nullopt;
  const c10::IValue weights = ConstantArgument(node, "params");
  const c10::IValue has_biases = ConstantArgument(node, "has_biases");
  const c10::IValue is_bidirectional = ConstantArgument(node, "bidirectional");
  const c10::IValue depth = ConstantArgument(node, "num_layers");
  if (!weights.isTensorList() || !has_biases.isBool() || !is_bidirectional.isBool() ||
      !depth.isInt() ||
      (ConstantArgument(node, "train") != c10::IValue(false) &&
       ConstantArgument(node, "dropout") != c10::IValue(0.0)))
    return std::nullopt;
  const std::vector<at::Tensor> tensors = weights.toTensorVector();
  const int64_t each = has_biases.toBool() ? 4 : 2;  // an LSTM with projections has one more
  if (tensors.empty() ||
      std::ssize(tensors) != each * depth.toInt() * (is_bidirectional.toBool() ? 2 : 1))
    return std::nullopt;
  FoundRecurrence found{node};
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    if (i % each < 2)
      found.layers.push_back({tensors[i], each == 4 ? tensors[i + 2] : at::Tensor()});
  }
  if (!std::ranges::all_of(found.layers, [](const LinearLayer& layer) { return CanPack(layer); }))
    return std::nullopt;
  const int64_t gates = (node->kind() == aten::lstm ? 4 : 3) * tensors[1].size(1);
  const auto has_gates = [&](const LinearLayer& layer) { return layer.weight.size(0) == gates; };
  return std::ranges::all_of(found.layers, has_gates) ? std::optional(found) : std::nullopt;
}

void AbsorbNorm(jit::Node* node, ConvolutionLayer& layer) {
  // A scripted batch norm first checks the rank, which is the input's too.
  for (const jit::Use& use : jit::use_list(node->output()->uses())) {
    if (use.user->kind() == aten::dim) use.user->replaceInput(0, node->input(0));
  }
  jit::Node* const user = OnlyUser(node);
  if (user == nullptr || user->kind() != aten::batch_norm || user->input(0) != node->output() ||
      jit::constant_as<bool>(user->input(5)) != false)
    return;
  ConvolutionLayer with_norm = layer;
  auto& [weight, bias, mean, variance, epsilon] = with_norm.norm;
  epsilon = jit::constant_as<double>(user->input(7)).value_or(-1);
  if (epsilon >= 0 && ReadConstant(user->input(1), weight) && ReadConstant(user->input(2), bias) &&
      ReadConstant(user->input(3), mean) && ReadConstant(user->input(4), variance) &&
      mean.defined() && CanPack(with_norm)) {
    layer = with_norm;
    Absorb(user, node);
  }
}

LayerRecipe RecipeOf(const FoundLayer& found, const Epilogue& epilogue) {
  if (const auto* linear = std::get_if<LinearLayer>(&found.layer))
    return {LayerRecipe::Linear{*linear}, epilogue};
  return {std::get<ConvolutionLayer>(found.layer), epilogue};
}

// With only a few weights, changing the images' layout would cost more than packing saves.
bool HasConvolutionsToPack(jit::Graph& graph) {
  constexpr int64_t kFewestWeights = 128;
  int64_t weights = 0;
  return std::ranges::any_of(NodesIn(graph.block()), [&](jit::Node* node) {
    if (const std::optional<FoundLayer> found = AsConvolution(node))
      weights += found->weight().numel();
    return weights >= kFewestWeights;
  });
}

struct Findings {
  std::vector<FoundLayer> layers;
  std::vector<FoundRecurrence> recurrences;
  StorageSet used_otherwise;
};

void FindLayers(const std::shared_ptr<jit::Graph>& graph, Findings& findings) {
  const bool packs_convolutions = HasConvolutionsToPack(*graph) && MakeIndifferentToLayouts(graph);
  absl::flat_hash_set<const jit::Node*> may_round;
  if (packs_convolutions) may_round = NodesThatMayRound(*graph);
  for (jit::Node* node : NodesIn(graph->block())) {
    std::optional<FoundLayer> found = AsLinear(node);
    if (!found && packs_convolutions) found = AsConvolution(node);
    if (auto* layer = found ? std::get_if<ConvolutionLayer>(&found->layer) : nullptr)
      layer->may_lose_zeros = may_round.contains(node);
    if (found) {
      findings.layers.push_back(*std::move(found));
    } else if (std::optional<FoundRecurrence> recurrence = AsRecurrence(node)) {
      findings.recurrences.push_back(*std::move(recurrence));
    } else {
      for (jit::Value* input : node->inputs())
        AddStorages(ConstantOrNone(input), findings.used_otherwise);
    }
  }
}

}  // namespace

StorageSet ConstantsThatMatter(jit::Graph& graph) {
  const bool may_round = HasConvolutionsToPack(graph);
  absl::flat_hash_set<const jit::Value*> known;  // if the constants' values are
  const auto is_known = [&](const jit::Value* value) { return known.contains(value); };
  StorageSet storages;
  for (jit::Node* node : NodesIn(graph.block())) {
    const bool folds = node->blocks().empty() && std::ranges::all_of(node->inputs(), is_known);
    if (folds) known.insert(node->outputs().begin(), node->outputs().end());
    if (!folds && !(may_round && MayMagnify(node))) continue;
    for (jit::Value* input : node->inputs()) AddStorages(ConstantOrNone(input), storages);
  }
  return storages;
}

std::vector<LayerRecipe> ExtractLayers(std::span<const FrozenMethod> methods) {
  Findings findings;
  for (const FrozenMethod& method : methods) FindLayers(method.graph(), findings);
  const auto is_free = [&](const at::Tensor& weight) {
    return !findings.used_otherwise.contains(weight.storage().unsafeGetStorageImpl());
  };

  std::vector<LayerRecipe> all;
  absl::flat_hash_map<std::string, int64_t> by_identity;  // a layer may be applied many times
  const auto index_of = [&](LayerRecipe recipe) {
    const std::string identity = recipe.Identity([](const c10::Storage& storage) {
      return absl::StrCat(reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl()));
    });
    const auto [index, is_new] = by_identity.emplace(identity, all.size());
    if (is_new) all.push_back(std::move(recipe));
    return index->second;
  };
  for (FoundLayer& found : findings.layers) {
    if (!is_free(found.weight())) continue;
    if (auto* layer = std::get_if<ConvolutionLayer>(&found.layer)) AbsorbNorm(found.node, *layer);
    Epilogue epilogue;
    jit::Value* const residual = AbsorbSum(found.node, epilogue);
    epilogue.activation = AbsorbActivation(found.node);
    ReplaceWithLayer(found.node, index_of(RecipeOf(found, epilogue)),
                     found.node->input(found.input), residual);
  }
  for (const auto& [node, layers] : findings.recurrences) {
    if (!std::ranges::all_of(layers, is_free, &LinearLayer::weight)) continue;
    std::vector<int64_t> indices;
    indices.reserve(layers.size());
    for (const LinearLayer& layer : layers)
      indices.push_back(index_of({LayerRecipe::Linear{layer}}));
    ReplaceWithRecurrence(node, indices, layers[1].weight.size(1));
  }
  return all;
}

}  // namespace torchd
