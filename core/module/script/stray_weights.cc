#include "core/module/script/stray_weights.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <algorithm>

#include "absl/container/flat_hash_map.h"

#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

bool ReadsOnlyItsType(const jit::Node* node) {
  const c10::Symbol kind = node->kind();
  return kind == c10::prim::dtype || kind == c10::prim::device || kind == c10::aten::size ||
         kind == c10::aten::dim;
}

bool IsInACallOf(const jit::Node* node, const c10::TypePtr& module_class) {
  const std::optional<jit::InlinedCallStackPtr> stack = node->callstack();
  return stack && std::ranges::any_of((*stack)->vec(), [&](const jit::InlinedCallStackEntry& call) {
           const std::optional<jit::ModuleInstanceInfo>& callee = std::get<2>(call);
           return callee && callee->class_type() == module_class;
         });
}

}  // namespace

void AddStrayWeights(jit::Function& method, std::set<std::string>& names) {
  const std::shared_ptr<jit::Graph> graph = jit::toGraphFunction(method).graph()->copy();
  jit::Inline(*graph);
  absl::flat_hash_map<const jit::Value*, std::string> prefixes = {{graph->inputs()[0], ""}};
  for (const jit::Node* node : NodesIn(graph->block())) {
    if (node->kind() != c10::prim::GetAttr || !prefixes.contains(node->input())) continue;
    const std::string name = prefixes[node->input()] + node->s(c10::attr::name);
    if (node->output()->type()->is_module()) prefixes[node->output()] = name + ".";
    const auto is_stray = [&](const jit::Use& use) {
      return !ReadsOnlyItsType(use.user) && !IsInACallOf(use.user, node->input()->type());
    };
    if (name.ends_with(".weight") && std::ranges::any_of(node->output()->uses(), is_stray))
      names.insert(name);
  }
}

}  // namespace torchd
