#include "core/module/graph/decompose.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/strings/match.h"
#include "torch/csrc/jit/api/function_impl.h"
#include "torch/csrc/jit/passes/inliner.h"
#include "torch/jit.h"

#include "core/module/graph/nodes.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// As in LibTorch's kernels, any value but zero in a mask hides a key, and a mask of type 1 has one
// row of keys for each sequence.
constexpr const char* kBlocks = R"(
def attend(x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, weight: Tensor,
           bias: Tensor, mask: Optional[Tensor], mask_type: Optional[int]) -> Tensor:
    added = x.new_zeros([x.size(1)])
    if mask is not None:
        added = x.new_zeros(mask.size()).masked_fill(mask != 0, float("-inf"))
        if mask_type is not None and mask_type == 1 and mask.dim() == 2:
            added = added.unsqueeze(1).unsqueeze(1)
    all = torch.linear(x, qkv_weight, qkv_bias).unflatten(2, [3, heads, width // heads])
    query, key, value = all.permute([2, 0, 3, 1, 4]).unbind(0)
    scores = torch.matmul(query, key.transpose(2, 3)) * float(width // heads) ** -0.5 + added
    attended = torch.matmul(scores.softmax(-1), value)
    return torch.linear(attended.transpose(1, 2).flatten(2), weight, bias)

def encode(x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, weight: Tensor,
           bias: Tensor, use_gelu: bool, norms_first: bool, epsilon: float, scale1: Tensor,
           shift1: Tensor, scale2: Tensor, shift2: Tensor, weight1: Tensor, bias1: Tensor,
           weight2: Tensor, bias2: Tensor, mask: Optional[Tensor],
           mask_type: Optional[int]) -> Tensor:
    y = torch.layer_norm(x, [width], scale1, shift1, epsilon) if norms_first else x
    x = attend(y, width, heads, qkv_weight, qkv_bias, weight, bias, mask, mask_type) + x
    x = x if norms_first else torch.layer_norm(x, [width], scale1, shift1, epsilon)
    y = torch.layer_norm(x, [width], scale2, shift2, epsilon) if norms_first else x
    y = torch.linear(y, weight1, bias1)
    x = torch.linear(torch.gelu(y) if use_gelu else torch.relu(y), weight2, bias2) + x
    return x if norms_first else torch.layer_norm(x, [width], scale2, shift2, epsilon)
)";

std::shared_ptr<jit::Graph> Compiled(const char* function) {
  const std::shared_ptr<jit::CompilationUnit> unit = jit::compile(kBlocks);
  std::shared_ptr<jit::Graph> code = jit::toGraphFunction(unit->get_function(function)).graph();
  jit::Inline(*code);
  return code;
}

void ReplaceWithCode(jit::Node* node, const std::shared_ptr<jit::Graph>& code,
                     at::ArrayRef<jit::Value*> arguments) {
  const jit::WithInsertPoint here(node);
  node->output(0)->replaceAllUsesWith(jit::insertGraph(*node->owningGraph(), *code, arguments)[0]);
  node->destroy();
}

}  // namespace

bool DecomposeBlocks(jit::Graph& graph) {
  const std::vector<jit::Node*> nodes = NodesIn(graph.block());
  const auto makes_nested_tensors = [](const jit::Node* node) {
    return absl::StartsWith(node->kind().toQualString(), "aten::_nested_tensor_from");
  };
  if (std::ranges::any_of(nodes, makes_nested_tensors)) return false;
  std::shared_ptr<jit::Graph> encode;
  std::shared_ptr<jit::Graph> attend;
  for (jit::Node* node : nodes) {
    const at::ArrayRef<jit::Value*> in = node->inputs();
    if (node->kind() == c10::aten::_transformer_encoder_layer_fwd && in.size() == 20) {
      if (encode == nullptr) encode = Compiled("encode");
      ReplaceWithCode(node, encode, in);
    } else if (node->kind() == c10::aten::_native_multi_head_attention && in.size() == 13 &&
               in[0] == in[1] && in[0] == in[2] && !node->output(1)->hasUses()) {
      if (attend == nullptr) attend = Compiled("attend");
      ReplaceWithCode(node, attend,
                      {in[0], in[3], in[4], in[5], in[6], in[7], in[8], in[9], in[12]});
    }
  }
  return encode != nullptr || attend != nullptr;
}

}  // namespace torchd
