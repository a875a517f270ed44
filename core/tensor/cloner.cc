#include "core/tensor/cloner.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "c10/core/GradMode.h"
#include "c10/core/InferenceMode.h"
#include "c10/core/impl/COW.h"

#include "core/tensor/scope.h"

namespace torchd {
namespace {

// The copy is the module's state, not the request's.
void MaterializeOutsideScope(c10::StorageImpl* storage) {
  const NoScope no_scope;
  c10::impl::cow::materialize_cow(storage);
}

bool IsPlain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
}

// Some writes leave the version counter alone (through .data, or batch norm's statistics), and some
// reads make the copy real (oneDNN's LSTM). So a real copy is compared.
bool Diverged(const c10::Storage& clone, const c10::Storage& source) {
  if (c10::impl::cow::is_cow_data_ptr(clone.data_ptr())) return false;
  if (clone.nbytes() != source.nbytes()) return true;
  return clone.device().is_cpu() && clone.nbytes() > 0 &&
         std::memcmp(clone.data(), source.data(), clone.nbytes()) != 0;
}

}  // namespace

c10::Storage ShareStorage(const c10::Storage& source) {
  const NoScope no_scope;
  DetachFromAnyScope(source);
  c10::StorageImpl& impl = *source.unsafeGetStorageImpl();
  // jit::load's storages have no allocator, which the copy needs.
  if (impl.allocator() == nullptr) impl.set_allocator(c10::GetAllocator(impl.device_type()));
  c10::intrusive_ptr<c10::StorageImpl> clone;
  if (impl.nbytes() > 0) clone = c10::impl::cow::lazy_clone_storage(impl);
  if (!clone) {
    return {c10::Storage::use_byte_size_t(), impl.nbytes(),
            impl.allocator()->clone(impl.data(), impl.nbytes()), impl.allocator(), true};
  }
  clone->set_resizable(true);
  if (clone->has_materializer()) {
    clone->clear_materializer();
    clone->set_materializer(MaterializeOutsideScope);
  }
  return {std::move(clone)};
}

at::Tensor ViewLike(const at::Tensor& layout, c10::Storage storage) {
  // A tensor made in inference mode would have no version counter.
  const c10::InferenceMode normal_tensors(false);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), layout.key_set(),
                                                             layout.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(),
                                                    layout.storage_offset());
  return view;
}

void TensorCloner::Substitute(const c10::Storage& source, c10::Storage replacement) {
  storages_[source.unsafeGetStorageImpl()] = std::move(replacement);
}

at::Tensor TensorCloner::Clone(const at::Tensor& source) {
  if (!source.defined()) return source;
  Pair& pair = tensors_[source.unsafeGetTensorImpl()];
  if (pair.clone.defined()) return pair.clone;
  pair.source = source;
  if (IsPlain(source)) {
    c10::Storage& storage = storages_[source.storage().unsafeGetStorageImpl()];
    if (!storage) storage = ShareStorage(source.storage());
    pair.clone = ViewLike(source, storage);
  } else {
    const NoScope no_scope;
    const c10::InferenceMode normal_tensors(false);
    const c10::NoGradGuard no_grad;
    pair.clone = source.clone();
  }
  if (source.requires_grad()) pair.clone.set_requires_grad(true);
  return pair.clone;
}

WriteDetector::WriteDetector(const TensorCloner& cloner) {
  watched_.reserve(cloner.tensors_.size());
  for (const auto& [impl, pair] : cloner.tensors_) {
    watched_.push_back({.source = pair.source,
                        .clone = pair.clone,
                        .version = pair.clone._version(),
                        .storage = IsPlain(pair.clone) ? pair.clone.storage() : c10::Storage()});
  }
}

bool WriteDetector::Written() const {
  return std::ranges::any_of(watched_, [](const Watched& watched) {
    if (watched.clone._version() != watched.version || watched.clone.grad().defined()) return true;
    if (!watched.storage) return false;
    return !watched.clone.storage().is_alias_of(watched.storage) ||
           Diverged(watched.storage, watched.source.storage());
  });
}

}  // namespace torchd
