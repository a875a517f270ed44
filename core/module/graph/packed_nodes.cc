#include "core/module/graph/packed_nodes.h"

#include <utility>

#include "torch/custom_class.h"
#include "torch/library.h"

#include "core/kernels/operators.h"
#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

thread_local std::span<const std::shared_ptr<const PackedLayer>> layers_in_use;

at::Tensor RunLayer(int64_t index, const at::Tensor& input,
                    const std::optional<at::Tensor>& residual) {
  TORCH_CHECK(index >= 0 && index < std::ssize(layers_in_use), "there is no such packed layer");
  return layers_in_use[index]->Run(input, residual.value_or(at::Tensor()));
}

c10::Symbol OwnSymbol(const char* name) {
  static torch::Library library = [] {
    torch::Library own(torch::Library::FRAGMENT, "torchd", std::nullopt, __FILE__, __LINE__);

    own.def("layer", &RunLayer);
    own.def("max_pool", &MaxPool);
    own.def("attention", &Attention);
    return own;
  }();
  return c10::Symbol::fromQualString(std::string("torchd::") + name);
}

}  // namespace

UsingLayers::UsingLayers(std::span<const std::shared_ptr<const PackedLayer>> layers) {
  layers_in_use = layers;
}

UsingLayers::~UsingLayers() { layers_in_use = {}; }

void ReplaceWithLayer(jit::Node* node, size_t layer, jit::Value* input, jit::Value* residual) {
  jit::Graph& graph = *node->owningGraph();
  const jit::WithInsertPoint here(node);
  const c10::Symbol symbol = OwnSymbol("layer");
  jit::Value* const index = graph.insertConstant(static_cast<int64_t>(layer));
  if (residual == nullptr) residual = graph.insertConstant(c10::IValue());
  jit::Node* const packed = graph.insertNode(graph.create(symbol, {index, input, residual}));
  packed->copyMetadata(node);
  node->output()->replaceAllUsesWith(packed->output());
  node->destroy();
}

bool IsPackedLayer(const jit::Node* node) { return node->kind() == OwnSymbol("layer"); }

void UseOwnOperators(jit::Graph& graph) {
  for (jit::Node* node : NodesIn(graph.block())) {
    const bool pools = node->kind() == c10::aten::max_pool2d && node->inputs().size() == 6;
    const bool attends =
        node->kind() == c10::aten::scaled_dot_product_attention && node->inputs().size() == 8;
    if (!pools && !attends) continue;
    node->replaceWithNewSymbol(OwnSymbol(pools ? "max_pool" : "attention"));
    node->destroy();
  }
}

}  // namespace torchd
