#include "core/module/script/layouts.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "torch/csrc/jit/ir/alias_analysis.h"

#include "core/module/script/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

constexpr auto kSeeLayouts = std::to_array<std::string_view>(
    {"stride", "is_contiguous", "storage_offset", "as_strided", "as_strided_", "as_strided_copy",
     "as_strided_scatter", "resize_", "resize_as_", "set_", "view_as_complex", "view_copy",
     "_unsafe_view", "_reshape_alias", "dim_order", "is_set_to"});

// Each gives a view or a copy, depending on the layout.
constexpr auto kViewOrCopy = std::to_array<std::string_view>(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous", "to"});

bool IsOneOf(const jit::Node* node, std::span<const std::string_view> names) {
  return node->kind().is_aten() && std::ranges::count(names, node->kind().toUnqualString()) > 0;
}

// Another library's operator may assume a layout.
bool SeesLayouts(jit::Node* node) {
  return (!node->kind().is_aten() && !node->kind().is_prim()) || IsOneOf(node, kSeeLayouts) ||
         (node->kind() == c10::aten::view && node->input(1)->type() == c10::IntType::get());
}

}  // namespace

bool MakeIndifferentToLayouts(const std::shared_ptr<jit::Graph>& graph) {
  const std::vector<jit::Node*> nodes = NodesIn(graph->block());
  if (std::ranges::any_of(nodes, SeesLayouts)) return false;
  std::vector<jit::Node*> writers = nodes;
  std::erase_if(writers, [](const jit::Node* node) { return !WritesToAnArgument(node); });
  const jit::AliasDb aliases(graph);
  for (jit::Node* node : nodes) {
    if (!IsOneOf(node, kViewOrCopy)) continue;
    // In a loop, an earlier line can run later.
    const auto writes_later = [&](jit::Node* writer) {
      return (writer->isAfter(node) || writer->owningBlock() != graph->block()) &&
             aliases.writesToAlias(writer, {node->output()});
    };
    if (std::ranges::any_of(writers, writes_later)) return false;
  }
  for (jit::Node* node : nodes) {
    // LibTorch's channels-last kernel loses the variance of a nearly flat image.
    if (IsOneOf(node, std::array<std::string_view, 2>{"group_norm", "native_group_norm"})) {
      const jit::WithInsertPoint here(node);
      node->replaceInput(0, graph->insert(c10::aten::contiguous, {node->input(0)}));
    }
    if (node->kind() != c10::aten::view && node->kind() != c10::aten::view_as) continue;
    node->replaceWithNewSymbol(node->kind() == c10::aten::view ? c10::aten::reshape
                                                               : c10::aten::reshape_as);
    node->destroy();
  }
  return true;
}

}  // namespace torchd
