#include "core/module/eager/hollow.h"

#include <cmath>
#include <span>
#include <stdexcept>
#include <utility>

#include "ATen/core/dispatch/Dispatcher.h"
#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "torch/library.h"

#include "core/tensor/cloner.h"

namespace torchd {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

// The parameters whose initialisation was skipped, by storage.
using Skipped = absl::flat_hash_map<const c10::StorageImpl*, at::Tensor>;
thread_local Skipped* skipped = nullptr;

const c10::StorageImpl* StorageOf(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// torch::nn::init fills a parameter in place, and autograd allows that only for initialisation.
bool InitialisesParameter(const c10::FunctionSchema& schema,
                          std::span<const c10::IValue> operands) {
  if (operands.empty() || !operands[0].isTensor() || schema.returns().size() != 1 ||
      !schema.is_mutable({c10::SchemaArgType::input, 0})) {
    return false;
  }
  const std::string& name = schema.name();
  const at::Tensor& self = operands[0].toTensor();
  return (name == "aten::uniform_" || name == "aten::normal_" || name == "aten::fill_" ||
          name == "aten::zero_") &&
         self.requires_grad() && self.is_leaf() && self.has_storage();
}

// Fills a skipped parameter with NaN before it is read. Anything computed from it will be stale
// once the real weights arrive, and NaN makes that visible, unlike uninitialised memory.
void Poison(const at::Tensor& tensor) {
  const auto parameter = skipped->extract(StorageOf(tensor));
  if (!parameter.empty()) ViewLike(parameter.mapped(), tensor.storage()).fill_(NAN);
}

void SkipInitialisation(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_calls(kKey);
  const c10::FunctionSchema& schema = op.schema();
  const std::span<const c10::IValue> operands = std::span(*stack).last(schema.arguments().size());
  if (skipped != nullptr && InitialisesParameter(schema, operands)) {
    skipped->emplace(StorageOf(operands[0].toTensor()), operands[0].toTensor());
    torch::jit::drop(*stack, operands.size() - 1);
    return;
  }
  for (size_t i = 0; skipped != nullptr && i < operands.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    // A view reads nothing, but `to`, `reshape` and the like may copy.
    if (alias != nullptr && !alias->isWrite() &&
        !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
      continue;
    }
    operands[i].visit([](const c10::IValue& value) {
      if (value.isTensor()) Poison(value.toTensor());
      return false;
    });
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&SkipInitialisation>());
}

}  // namespace

std::shared_ptr<torch::nn::Module> BuildHollow(const ModuleBuilder& build) {
  Skipped own;
  const absl::Cleanup restore = [outer = std::exchange(skipped, &own)] { skipped = outer; };
  const c10::impl::IncludeDispatchKeyGuard hollow(kKey);
  std::shared_ptr<torch::nn::Module> module = build();
  if (module == nullptr) throw std::invalid_argument("the builder gave no module");
  return module;
}

}  // namespace torchd
