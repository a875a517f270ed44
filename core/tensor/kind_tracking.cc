// Propagates kinds through operations, using a dispatch key that only KindTracking enables.
#include <span>
#include <utility>

#include "ATen/core/dispatch/Dispatcher.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "torch/library.h"

#include "core/base/text.h"
#include "core/tensor/kind.h"
#include "core/tensor/kind_tag.h"

namespace torchd {
namespace {

using c10::IValue;
using TagPtr = c10::intrusive_ptr<KindTag>;

// The only thread-wide mode key that LibTorch itself never uses.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

template <typename Visit>
void ForEachTensor(const IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& member : value.toListRef()) {
      if (member.isTensor()) visit(member.toTensor());
    }
  }
}

[[noreturn]] void ThrowUnrelated(const c10::OperatorHandle& op, const Kind& a, const Kind& b) {
  throw std::invalid_argument(absl::StrCat("the unrelated kinds ", Quote(a.name()), " and ",
                                           Quote(b.name()), " meet in ", op.operator_name().name));
}

// The tag that the results get; null if no operand has a kind to pass on.
TagPtr MostDerived(const c10::OperatorHandle& op, std::span<const IValue> operands) {
  absl::InlinedVector<KindTag*, 4> tags;
  KindTag* best = nullptr;
  for (const IValue& operand : operands) {
    ForEachTensor(operand, [&](const at::Tensor& tensor) {
      KindTag* tag = KindTag::Of(tensor);
      if (tag == nullptr) return;
      tag = tag->Effective();
      if (tag->is_parameter || !tag->kind) return;
      tags.push_back(tag);
      if (best == nullptr || tag->kind.IsA(best->kind)) best = tag;
    });
  }
  // Check in a second pass: a later operand may derive from two earlier, unrelated ones.
  for (const KindTag* tag : tags) {
    if (!best->kind.IsA(tag->kind)) ThrowUnrelated(op, best->kind, tag->kind);
  }
  if (best != nullptr && best->base.defined()) return c10::make_intrusive<KindTag>(best->kind);
  return TagPtr::reclaim_copy(best);
}

// A write through a view is a write to its base.
void NoteWrite(const c10::OperatorHandle& op, const at::TensorBase& tensor, const TagPtr& written) {
  const KindTag* tag = KindTag::Of(tensor);
  if (!tensor.defined() || (tag != nullptr && tag->is_parameter)) return;
  if (tag == nullptr || !tag->base.defined()) {
    if (tag != nullptr && tag->kind.IsA(written->kind)) return;
    if (tag != nullptr && !written->kind.IsA(tag->kind))
      ThrowUnrelated(op, tag->kind, written->kind);
    tensor.unsafeGetTensorImpl()->set_backend_meta(written);
    return;
  }
  NoteWrite(op, tag->base, written);
  tensor.unsafeGetTensorImpl()->set_backend_meta(
      c10::make_intrusive<KindTag>(written->kind, false, tag->base));
}

// The tensor to record as the base of views of `viewed`; undefined for a parameter.
at::TensorBase BaseFor(const at::Tensor& viewed) {
  const KindTag* tag = KindTag::Of(viewed);
  if (tag != nullptr && tag->is_parameter) return {};
  return tag != nullptr && tag->base.defined() ? tag->base : at::TensorBase(viewed);
}

void TagResult(at::Tensor& result, TagPtr tag, const at::TensorBase& base) {
  if (!result.defined()) return;
  // Operations such as `to` and `dropout` can return an operand, whose own kind must stay.
  if (result.use_count() > 1) {
    if (KindOf(result).name() == (tag ? tag->kind.name() : "")) return;
    result = result.layout() == at::kStrided ? result.alias() : result.clone();
  }
  if (base.defined() && result.is_alias_of(base))
    tag = c10::make_intrusive<KindTag>(tag ? tag->kind : Kind(), false, base);
  if (tag || KindTag::Of(result) != nullptr)
    result.unsafeGetTensorImpl()->set_backend_meta(std::move(tag));
}

void TagResults(IValue& results, TagPtr tag, const at::TensorBase& base) {
  if (results.isTensor()) {
    TagResult(results.toTensor(), std::move(tag), base);
  } else if (results.isTensorList()) {
    const c10::List<at::Tensor> list = results.toTensorList();
    for (size_t i = 0; i < list.size(); ++i) {
      at::Tensor member = list.extract(i);
      TagResult(member, tag, base);
      list.set(i, std::move(member));
    }
  }
}

bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void PassKinds(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span<const IValue> operands = std::span(*stack).last(schema.arguments().size());
  const TagPtr tag = MostDerived(op, operands);
  at::TensorBase base;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (schema.arguments()[i].alias_info() == nullptr) continue;
    ForEachTensor(operands[i], [&](const at::Tensor& tensor) {
      if (!IsWritten(schema.arguments()[i])) {
        base = BaseFor(tensor);
      } else if (tag) {
        NoteWrite(op, tensor, tag);
      }
    });
  }

  // Do not track the operations that this one calls internally.
  const c10::impl::ExcludeDispatchKeyGuard untracked(kKey);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);

  const std::span<IValue> results = std::span(*stack).last(schema.returns().size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (!IsWritten(schema.returns()[i])) TagResults(results[i], tag, base);
  }
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&PassKinds>());
}

}  // namespace

KindTracking::KindTracking(bool on) : was_on_(IsOn()) {
  if (on != was_on_) c10::impl::tls_set_dispatch_key_included(kKey, on);
}

KindTracking::~KindTracking() { c10::impl::tls_set_dispatch_key_included(kKey, was_on_); }

bool KindTracking::IsOn() { return c10::impl::tls_is_dispatch_key_included(kKey); }

}  // namespace torchd
