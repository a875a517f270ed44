#include "core/module/graph/packed_nodes.h"

#include <utility>

#include "torch/custom_class.h"
#include "torch/library.h"

#include "core/kernels/operators.h"
#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

struct LayerHolder final : torch::CustomClassHolder {
  explicit LayerHolder(std::shared_ptr<const PackedLayer> layer) : layer(std::move(layer)) {}

  std::shared_ptr<const PackedLayer> layer;
};

at::Tensor RunLayer(const c10::intrusive_ptr<LayerHolder>& holder, const at::Tensor& input,
                    const std::optional<at::Tensor>& residual) {
  return holder->layer->Run(input, residual.value_or(at::Tensor()));
}

c10::Symbol OwnSymbol(const char* name) {
  static torch::Library library = [] {
    torch::Library own(torch::Library::FRAGMENT, "torchd", std::nullopt, __FILE__, __LINE__);
    own.class_<LayerHolder>("Layer");
    own.def("layer", &RunLayer);
    own.def("max_pool", &MaxPool);
    own.def("attention", &Attention);
    return own;
  }();
  return c10::Symbol::fromQualString(std::string("torchd::") + name);
}

}  // namespace

void ReplaceWithLayer(jit::Node* node, std::shared_ptr<const PackedLayer> layer, jit::Value* input,
                      jit::Value* residual) {
  jit::Graph& graph = *node->owningGraph();
  const jit::WithInsertPoint here(node);
  const c10::Symbol symbol = OwnSymbol("layer");
  jit::Value* const holder =
      graph.insertConstant(c10::make_intrusive<LayerHolder>(std::move(layer)));
  if (residual == nullptr) residual = graph.insertConstant(c10::IValue());
  jit::Node* const packed = graph.insertNode(graph.create(symbol, {holder, input, residual}));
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
