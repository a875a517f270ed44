// How a tensor carries its kind. Internal to core/tensor.
#pragma once

#include <typeinfo>
#include <utility>

#include "ATen/core/TensorBase.h"

#include "core/tensor/kind.h"

namespace torchd {

// Immutable, so tensors share it.
struct KindTag final : c10::BackendMeta {
  explicit KindTag(Kind kind, bool is_parameter = false, at::TensorBase base = {})
      : kind(std::move(kind)), is_parameter(is_parameter), base(std::move(base)) {}

  static KindTag* Of(const at::TensorBase& tensor) {
    c10::BackendMeta* meta = tensor.unsafeGetTensorImpl()->get_backend_meta();
    return meta != nullptr && typeid(*meta) == typeid(KindTag) ? static_cast<KindTag*>(meta)
                                                               : nullptr;
  }

  // The tag that holds the tensor's kind: the base's tag, if a write has made that more derived.
  KindTag* Effective() {
    KindTag* written = base.defined() ? Of(base) : nullptr;
    return written != nullptr && written->kind.IsA(kind) ? written : this;
  }

  const Kind kind;
  const bool is_parameter;
  const at::TensorBase base;  // the viewed tensor, which inference mode does not record
};

}  // namespace torchd
