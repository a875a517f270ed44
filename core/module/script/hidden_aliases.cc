#include "core/module/script/hidden_aliases.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "torch/csrc/jit/ir/alias_analysis.h"
#include "torch/library.h"

#include "core/module/script/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

constexpr auto kMayReturnInput = std::to_array<std::string_view>(
    {"type_as", "atleast_1d", "atleast_2d", "atleast_3d", "sum_to_size", "conj_physical",
     "to_dense", "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "einsum",
     "cartesian_prod", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"});

// Does nothing, but says that it writes to its argument.
c10::Symbol WrittenSymbol() {
  static torch::Library library = [] {
    torch::Library own(torch::Library::FRAGMENT, "torchd", std::nullopt, __FILE__, __LINE__);
    own.def("written(Tensor(a!) tensor) -> ()", [](const at::Tensor& /*tensor*/) {});
    return own;
  }();
  return c10::Symbol::fromQualString("torchd::written");
}

// The tensor that `node` may return, or null. Of a list, only a lone member can be.
jit::Value* HiddenAliasOf(jit::Node* node) {
  if (!node->kind().is_aten() ||
      std::ranges::count(kMayReturnInput, node->kind().toUnqualString()) == 0)
    return nullptr;
  jit::Value* input = node->input(node->kind() == c10::aten::einsum ? 1 : 0);
  if (input->node()->kind() == c10::prim::ListConstruct && input->node()->inputs().size() == 1)
    input = input->node()->input();
  return input->type()->kind() == c10::TypeKind::TensorType ? input : nullptr;
}

}  // namespace

bool MarkWritesThroughHiddenAliases(const std::shared_ptr<jit::Graph>& graph) {
  std::vector<jit::Node*> suspects = NodesIn(graph->block());
  if (std::ranges::none_of(suspects, WritesToAnArgument)) return false;
  std::erase_if(suspects, [](jit::Node* node) { return HiddenAliasOf(node) == nullptr; });
  bool has_marked = false;
  // One mark can show that the result of an earlier operator is written to.
  while (!suspects.empty()) {
    const jit::AliasDb aliases(graph);
    const auto found = std::ranges::partition(suspects, [&](jit::Node* node) {
      return !aliases.hasWriters(node->output()) || aliases.hasWriters(HiddenAliasOf(node));
    });
    if (found.empty()) break;
    for (jit::Node* node : found)
      graph->create(WrittenSymbol(), {HiddenAliasOf(node)}, 0)->insertBefore(node);
    suspects.erase(found.begin(), found.end());
    has_marked = true;
  }
  return has_marked;
}

}  // namespace torchd
