#include "core/module/graph/packing.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "torch/csrc/jit/ir/constants.h"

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

bool ReadConstant(jit::Value* argument, ConvolutionLayer::Pair& pair) {
  const c10::IValue value = ConstantOrNone(argument);
  if (!value.isIntList()) return false;
  const std::vector<int64_t> list = value.toIntVector();
  if (list.empty() || list.size() > 2) return false;
  pair = {list.front(), list.back()};
  return true;
}

bool IsConstantOne(jit::Value* argument) {
  const c10::IValue value = ConstantOrNone(argument);
  return value.isInt() && value.toInt() == 1;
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

// A trace records every convolution as _convolution, including transposed ones, and a decomposed
// program as convolution.
std::optional<FoundLayer> AsConvolution(jit::Node* node) {
  const bool is_traced = node->kind() == aten::_convolution || node->kind() == aten::convolution;
  if (!is_traced && node->kind() != aten::conv2d) return std::nullopt;
  if (is_traced && jit::constant_as<bool>(node->input(6)) != false) return std::nullopt;
  ConvolutionLayer layer;
  layer.groups = jit::constant_as<int64_t>(node->input(is_traced ? 8 : 6)).value_or(0);
  const bool is_known =
      ReadConstant(node->input(1), layer.weight) && ReadConstant(node->input(2), layer.bias) &&
      ReadConstant(node->input(3), layer.stride) && ReadConstant(node->input(4), layer.padding) &&
      ReadConstant(node->input(5), layer.dilation);
  return is_known && CanPack(layer) ? std::optional(FoundLayer{node, 0, layer}) : std::nullopt;
}

// The only user of `node`'s output, provided that it always runs when `node` does; otherwise null.
jit::Node* OnlyUser(jit::Node* node) {
  const jit::use_list& uses = node->output()->uses();
  return uses.size() == 1 && uses[0].user->owningBlock() == node->owningBlock() ? uses[0].user
                                                                                : nullptr;
}

void Absorb(jit::Node* user, jit::Node* node) {
  user->output()->replaceAllUsesWith(node->output());
  user->destroy();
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

bool MayWriteBetween(jit::Node* first, jit::Node* last) {
  for (jit::Node* node = first->next(); node != last; node = node->next()) {
    if (WritesToAnArgument(node)) return true;
    for (jit::Block* block : node->blocks()) {
      if (std::ranges::any_of(NodesIn(block), WritesToAnArgument)) return true;
    }
  }
  return false;
}

// Returns the residual, or null.
jit::Value* AbsorbSum(jit::Node* node, Epilogue& epilogue) {
  jit::Node* const user = OnlyUser(node);
  if (user == nullptr || (user->kind() != aten::add && user->kind() != aten::add_) ||
      user->inputs().size() != 3 || !IsConstantOne(user->input(2)))
    return nullptr;
  const bool is_first = user->input(0) == node->output();
  const bool in_place = user->kind() == aten::add_;
  jit::Value* const residual = user->input(is_first ? 1 : 0);
  if (!IsTensor(residual) || !residual->node()->isBefore(node) || MayWriteBetween(node, user))
    return nullptr;
  // Fusing drops the in-place write to the residual, so nothing else may use the residual.
  if (in_place && !is_first &&
      (!IsPackedLayer(residual->node()) || OnlyUser(residual->node()) != user))
    return nullptr;
  using Operand = const at::Tensor&;
  if (in_place && is_first)
    epilogue.sum = [](Operand out, Operand other) { return out.add_(other); };
  if (in_place && !is_first)
    epilogue.sum = [](Operand out, Operand other) { return other.add_(out); };
  if (!in_place && !is_first)
    epilogue.sum = [](Operand out, Operand other) { return other.add(out); };
  Absorb(user, node);
  return residual;
}

void AbsorbActivation(jit::Node* node, Epilogue& epilogue) {
  jit::Node* const user = OnlyUser(node);
  if (user == nullptr) return;
  const c10::Symbol kind = user->kind();
  if (user->inputs().size() == 1) {
    if (kind == aten::relu || kind == aten::relu_) epilogue.activation = Activation::kRelu;
    if (kind == aten::silu || kind == aten::silu_) epilogue.activation = Activation::kSilu;
    if (kind == aten::tanh || kind == aten::tanh_) epilogue.activation = Activation::kTanh;
  } else if (kind == aten::gelu && user->inputs().size() == 2) {
    const std::optional<std::string> form = jit::constant_as<std::string>(user->input(1));
    if (form == "none") epilogue.activation = Activation::kGelu;
    if (form == "tanh") epilogue.activation = Activation::kGeluTanh;
  }
  if (epilogue.activation != Activation::kNone) Absorb(user, node);
}

LayerRecipe RecipeOf(const FoundLayer& found, const Epilogue& epilogue) {
  if (const auto* linear = std::get_if<LinearLayer>(&found.layer))
    return {LayerRecipe::Linear{*linear}, epilogue};
  return {std::get<ConvolutionLayer>(found.layer), epilogue};
}

bool HasConvolution(jit::Graph& graph) {
  return std::ranges::any_of(NodesIn(graph.block()),
                             [](jit::Node* node) { return AsConvolution(node).has_value(); });
}

}  // namespace

StorageSet ConstantsThatMatter(jit::Graph& graph) {
  const bool may_round = HasConvolution(graph);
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
  std::vector<FoundLayer> layers;
  StorageSet used_otherwise;
  for (const FrozenMethod& method : methods) {
    const bool packs_convolutions =
        HasConvolution(*method.graph()) && MakeIndifferentToLayouts(method.graph());
    absl::flat_hash_set<const jit::Node*> may_round;
    if (packs_convolutions) may_round = NodesThatMayRound(*method.graph());
    for (jit::Node* node : NodesIn(method.graph()->block())) {
      std::optional<FoundLayer> found = AsLinear(node);
      if (!found && packs_convolutions) found = AsConvolution(node);
      if (auto* layer = found ? std::get_if<ConvolutionLayer>(&found->layer) : nullptr)
        layer->may_lose_zeros = may_round.contains(node);
      if (found) {
        layers.push_back(*std::move(found));
        continue;
      }
      for (jit::Value* input : node->inputs()) AddStorages(ConstantOrNone(input), used_otherwise);
    }
  }

  std::vector<LayerRecipe> all;
  absl::flat_hash_map<std::string, size_t> by_identity;  // a layer may be applied many times
  const auto address = [](const c10::Storage& storage) {
    return absl::StrCat(reinterpret_cast<uintptr_t>(storage.unsafeGetStorageImpl()));
  };
  for (FoundLayer& found : layers) {
    if (used_otherwise.contains(found.weight().storage().unsafeGetStorageImpl())) continue;
    if (auto* layer = std::get_if<ConvolutionLayer>(&found.layer)) AbsorbNorm(found.node, *layer);
    Epilogue epilogue;
    jit::Value* const residual = AbsorbSum(found.node, epilogue);
    AbsorbActivation(found.node, epilogue);
    LayerRecipe recipe = RecipeOf(found, epilogue);
    const auto [index, is_new] = by_identity.emplace(recipe.Identity(address), all.size());
    if (is_new) all.push_back(std::move(recipe));
    ReplaceWithLayer(found.node, index->second, found.node->input(found.input), residual);
  }
  return all;
}

}  // namespace torchd
