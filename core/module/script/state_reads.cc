#include "core/module/script/state_reads.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"

#include "core/checkpoint/weights.h"
#include "core/module/graph/freeze.h"
#include "core/module/graph/nodes.h"
#include "core/module/script/script_state.h"

namespace torchd {
namespace {

namespace jit = torch::jit;

// The most values that item() or tolist() is likely to have turned into numbers in the code.
constexpr int64_t kFewValues = 16;

// A trace stores each Python number as a zero-dimensional double or integer tensor.
bool IsPythonNumber(const at::Tensor& tensor) {
  return tensor.dim() == 0 && (tensor.scalar_type() == at::kDouble || !tensor.is_floating_point());
}

// Whether `constant` is a copy of the weight or of a view of it, as when a list held the weight
// too.
bool IsCopyOf(const at::Tensor& weight, const at::Tensor& constant) {
  const size_t size = weight.storage().nbytes();
  return weight.is_cpu() && constant.is_cpu() && weight.is_floating_point() && weight.numel() > 1 &&
         size == constant.storage().nbytes() &&
         std::memcmp(weight.storage().data(), constant.storage().data(), size) == 0 &&
         !weight.min().equal(weight.max());  // all ones or zeros may be chance
}

}  // namespace

void StateReads::AddValue(const c10::IValue& value) {
  if (value.isObject() && !value.isModule()) return;
  value.visit([&](const c10::IValue& part) {
    has_floats_ |= part.isDouble();
    if (part.isTensor() && part.toTensor().has_storage()) tensors_.push_back(part.toTensor());
    return part.isObject() && !part.isModule();
  });
}

void StateReads::Add(jit::Graph& graph) {
  absl::flat_hash_map<const jit::Value*, c10::IValue> modules = {{graph.inputs()[0], module_}};
  for (jit::Node* node : NodesIn(graph.block())) {
    if (node->kind() == c10::prim::Constant) {
      if (node->hasAttribute(c10::attr::value)) AddValue(ConstantOrNone(node->output()));
    } else if (node->kind() == c10::prim::GetAttr && modules.contains(node->input())) {
      const c10::IValue value =
          modules[node->input()].toObjectRef().getAttr(node->s(c10::attr::name));
      if (value.isModule()) modules[node->output()] = value;
      if (!value.isModule() && node->output()->hasUses()) AddValue(value);
    } else if (node->kind() != c10::prim::SetAttr) {
      // If a module is passed on, for example to a fork, any part of it may be read.
      for (const jit::Value* input : node->inputs()) {
        if (modules.contains(input)) AddValue(modules[input]);
      }
    }
  }
}

void StateReads::MarkFixedTensors(const StateDict& own_weights, StateSpec& spec) const {
  const auto storage_of = [](const at::Tensor& tensor) {
    return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
  };
  absl::flat_hash_map<std::string, const c10::StorageImpl*> by_name;
  StorageSet state;
  for (const StateLayout::Entry& entry : ScriptStateOf(module_.toObjectRef(), /*recursive=*/true))
    state.insert(by_name[entry.name] = storage_of(entry.tensor));
  StorageSet read;
  bool has_numbers = has_floats_;
  std::vector<at::Tensor> constants;
  for (const at::Tensor& tensor : tensors_) {
    read.insert(storage_of(tensor));
    if (state.contains(storage_of(tensor))) continue;
    has_numbers |= IsPythonNumber(tensor);
    if (!IsPythonNumber(tensor)) constants.push_back(tensor);
  }
  const bool reads_buffers = std::ranges::any_of(spec.tensors, [&](const TensorSpec& tensor) {
    return !tensor.is_parameter && read.contains(by_name[tensor.name]);
  });
  for (TensorSpec& tensor : spec.tensors) {
    const auto own = own_weights.find(tensor.name);
    // The step counters of PyTorch's batch norm and AveragedModel.
    const bool is_counter =
        tensor.name.ends_with("num_batches_tracked") || tensor.name.ends_with("n_averaged");
    if (own == own_weights.end() || is_counter) continue;
    const at::Tensor& values = own->second;
    const auto is_copy = [&](const at::Tensor& constant) {
      return tensor.is_parameter && values.has_storage() && IsCopyOf(values, constant);
    };
    if (read.contains(by_name[tensor.name]) && std::ranges::none_of(constants, is_copy)) continue;
    tensor.may_be_in_constants = !constants.empty() || (has_numbers && values.is_floating_point() &&
                                                        values.numel() <= kFewValues);
    if (tensor.may_be_in_constants || reads_buffers) tensor.fixed_digest = DigestOfValues(values);
  }
  spec.has_nan_in_code =
      !spec.fixed_reason.empty() && std::ranges::any_of(tensors_, [](const at::Tensor& tensor) {
        return tensor.dim() > 0 && tensor.is_floating_point() && tensor.isnan().any().item<bool>();
      });
}

}  // namespace torchd
