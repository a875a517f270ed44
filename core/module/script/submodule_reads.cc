#include "core/module/script/submodule_reads.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "torch/csrc/jit/api/compilation_unit.h"
#include "torch/csrc/jit/api/function_impl.h"

#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

using SubmoduleKey = std::pair<const jit::Value*, std::string>;

bool ReplacesASubmodule(const jit::Node* node) {
  if (node->hasAttribute(c10::attr::Subgraph))
    return std::ranges::any_of(NodesIn(node->g(c10::attr::Subgraph)->block()), ReplacesASubmodule);
  return node->kind() == c10::prim::SetAttr && node->input(1)->type()->is_module();
}

void MergeReadsIn(jit::Block* block, absl::flat_hash_map<SubmoduleKey, jit::Value*>& visible) {
  std::vector<SubmoduleKey> own;
  for (auto next = block->nodes().begin(); next != block->nodes().end();) {
    jit::Node* const node = *next++;
    for (jit::Block* inner : node->blocks()) MergeReadsIn(inner, visible);
    if (node->kind() != c10::prim::GetAttr || !node->output()->type()->is_module()) continue;
    const auto [first, is_new] =
        visible.try_emplace({node->input(), node->s(c10::attr::name)}, node->output());
    if (is_new) {
      own.push_back(first->first);
    } else {
      node->output()->replaceAllUsesWith(first->second);
      node->destroy();
    }
  }
  for (const SubmoduleKey& key : own) visible.erase(key);
}

}  // namespace

void MergeSubmoduleReads(const c10::ivalue::Object& module) {
  std::vector<jit::Block*> bodies;
  for (jit::Function* function : module.type()->compilation_unit()->get_functions()) {
    if (!function->isGraphFunction()) continue;
    bodies.push_back(jit::toGraphFunction(*function).graph()->block());
    if (std::ranges::any_of(NodesIn(bodies.back()), ReplacesASubmodule)) return;
  }
  absl::flat_hash_map<SubmoduleKey, jit::Value*> visible;
  for (jit::Block* body : bodies) MergeReadsIn(body, visible);
}

}  // namespace torchd
