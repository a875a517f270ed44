#include "core/module/graph/packed_nodes.h"

#include <utility>

#include "torch/library.h"

#include "core/kernels/recurrent.h"
#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

thread_local std::span<const std::shared_ptr<const PackedLayer>> layers_in_use;

at::Tensor RunLayer(int64_t index, const at::Tensor& input,
                    const std::optional<at::Tensor>& residual) {
  return LayerAt(index).Run(input, residual.value_or(at::Tensor()));
}

std::vector<at::Tensor> RunCells(at::IntArrayRef indices, int64_t width, int64_t states,
                                 bool is_bidirectional, const at::Tensor& input,
                                 const std::optional<at::Tensor>& batch_sizes, at::TensorList state,
                                 bool is_batch_first) {
  TORCH_CHECK(std::ssize(state) == states, "a recurrent layer got ", state.size(),
              " states; expected ", states);
  std::vector<const PackedLayer*> layers;
  for (const int64_t index : indices) layers.push_back(&LayerAt(index));
  const Recurrence recurrence{layers, is_bidirectional ? 2 : 1, width};
  return batch_sizes ? RunRecurrence(recurrence, input, *batch_sizes, state)
                     : RunRecurrence(recurrence, input, state, is_batch_first);
}

c10::Symbol PackedSymbol(const char* name) {
  static torch::Library library = [] {
    torch::Library own(torch::Library::FRAGMENT, "torchd", std::nullopt, __FILE__, __LINE__);
    own.def("layer", &RunLayer);
    own.def("cells", &RunCells);
    return own;
  }();
  return c10::Symbol::fromQualString(std::string("torchd::") + name);
}

}  // namespace

UsingLayers::UsingLayers(std::span<const std::shared_ptr<const PackedLayer>> layers) {
  layers_in_use = layers;
}

UsingLayers::~UsingLayers() { layers_in_use = {}; }

const PackedLayer& LayerAt(int64_t index) {
  TORCH_CHECK(index >= 0 && index < std::ssize(layers_in_use), "there is no such packed layer");
  return *layers_in_use[index];
}

void ReplaceWithLayer(jit::Node* node, int64_t layer, jit::Value* input, jit::Value* residual) {
  node->output()->replaceAllUsesWith(
      InsertCall(node, PackedSymbol("layer"), {layer, input, OrNone(residual)}));
  node->destroy();
}

void ReplaceWithRecurrence(jit::Node* node, const std::vector<int64_t>& layers, int64_t width) {
  jit::Graph& graph = *node->owningGraph();
  const jit::WithInsertPoint here(node);
  const bool is_packed = node->hasNamedInput("batch_sizes");
  jit::Value* state = node->namedInput("hx");
  if (IsTensor(state))
    state = graph.insertNode(graph.createList(c10::TensorType::get(), {state}))->output();
  const size_t count = node->outputs().size();
  jit::Value* const results = InsertCall(
      node, PackedSymbol("cells"),
      {layers, width, static_cast<int64_t>(count - 1), node->namedInput("bidirectional"),
       node->input(0), OrNone(is_packed ? node->namedInput("batch_sizes") : nullptr), state,
       is_packed ? jit::NamedValue(false) : jit::NamedValue(node->namedInput("batch_first"))});
  results->setType(c10::ListType::ofTensors());
  node->replaceAllUsesWith(graph.insertNode(graph.createListUnpack(results, count)));
  node->destroy();
}

bool IsPackedLayer(const jit::Node* node) { return node->kind() == PackedSymbol("layer"); }

}  // namespace torchd
