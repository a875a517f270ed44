#include "core/tensor/cloner.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "c10/core/DeviceGuard.h"
#include "c10/core/GradMode.h"
#include "c10/core/InferenceMode.h"
#include "c10/core/impl/COW.h"

#include "core/tensor/copy_on_write.h"
#include "core/tensor/kind.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

bool IsPlain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
}

at::Tensor TensorOn(c10::Storage storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey({}, at::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
}

at::Tensor AsBytes(const c10::Storage& storage) {
  at::Tensor bytes = TensorOn(storage, caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  return bytes;
}

// Compares bytes, because some writes skip the version counter (through .data, or to batch norm's
// statistics), and some reads trigger the copy (oneDNN's LSTM).
bool Diverged(const c10::Storage& clone, const c10::Storage& source) {
  if (c10::impl::cow::is_cow_data_ptr(clone.data_ptr())) return false;
  if (clone.nbytes() != source.nbytes()) return true;
  if (!clone.device().is_cpu()) return !AsBytes(clone).equal(AsBytes(source));
  return clone.nbytes() > 0 && std::memcmp(clone.data(), source.data(), clone.nbytes()) != 0;
}

// Gives `to` the data of `from`, which is left with none.
void MoveData(const c10::Storage& from, const c10::Storage& to) {
  c10::StorageImpl& source = *from.unsafeGetStorageImpl();
  c10::StorageImpl& target = *to.unsafeGetStorageImpl();
  target.set_data_ptr_noswap(std::move(source._mutable_data_ptr_no_checks()));
  target.set_allocator(source.allocator());
  RedirectCopyOnWrite(target);
}

// Turns `target` into `clone`, in place. set_data would refuse some changes of device.
void Overwrite(const at::Tensor& target, const at::Tensor& clone) {
  const c10::InferenceMode normal_tensors(false);
  target.set_requires_grad(false);
  target.unsafeGetTensorImpl()->shallow_copy_from(clone.getIntrusivePtr());
  target.set_requires_grad(clone.requires_grad());
  CopyKind(clone, target);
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
    const c10::DeviceGuard on_device(impl.device());
    return {c10::Storage::use_byte_size_t(), impl.nbytes(),
            impl.allocator()->clone(impl.data(), impl.nbytes()), impl.allocator(), true};
  }
  clone->set_resizable(true);
  RedirectCopyOnWrite(*clone);
  return {std::move(clone)};
}

void Hollow(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  impl.set_data_ptr_noswap(c10::DataPtr(nullptr, impl.device()));
  RedirectCopyOnWrite(impl);
  impl.release_data_and_set_meta_custom_data_ptr_error_msg_("the tensor has no values yet");
}

bool IsHollow(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() == nullptr;
}

at::Tensor ViewLike(const at::Tensor& layout, c10::Storage storage) {
  // A tensor made in inference mode would have no version counter.
  const c10::InferenceMode normal_tensors(false);
  at::Tensor view = TensorOn(std::move(storage), layout.dtype());
  view._set_conj(layout.is_conj());
  view._set_neg(layout.is_neg());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides(),
                                                    layout.storage_offset());
  return view;
}

bool SameLayout(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.device() == b.device() && a.sizes() == b.sizes() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous())) &&
         a.storage_offset() == b.storage_offset() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

void TensorCloner::Substitute(const c10::Storage& source, c10::Storage replacement) {
  storages_[source.unsafeGetStorageImpl()] = std::move(replacement);
}

at::Tensor TensorCloner::Clone(const at::Tensor& source) {
  if (!source.defined()) return source;
  Pair& pair = tensors_[source.unsafeGetTensorImpl()];
  if (pair.clone.defined()) return pair.clone;
  pair.source = source;
  const NoScope no_scope;
  const c10::InferenceMode normal_tensors(false);
  const c10::NoGradGuard no_grad;
  const c10::Device device = device_.value_or(source.device());
  if (IsPlain(source)) {
    c10::Storage& storage = storages_[source.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = device == source.device() ? ShareStorage(source.storage())
                                          : AsBytes(source.storage()).to(device).storage();
    }
    pair.clone = ViewLike(source, storage);
  } else {
    pair.clone = source.clone().to(device);
  }
  if (source.requires_grad()) pair.clone.set_requires_grad(true);
  CopyKind(source, pair.clone);
  return pair.clone;
}

bool TensorCloner::CloneInto(const at::Tensor& source, const at::Tensor& target) {
  const auto [known, is_new] = targets_.try_emplace(target.unsafeGetTensorImpl(), source, target);
  if (!is_new) return known->second.source.is_same(source);
  if (target.is_same(source) || (IsPlain(source) && target.is_alias_of(source))) return false;
  if (IsPlain(source) && IsPlain(target) && SameLayout(source, target) &&
      target.storage().nbytes() == source.storage().nbytes() &&
      !storages_.contains(source.storage().unsafeGetStorageImpl()) &&
      reused_.insert(target.storage().unsafeGetStorageImpl()).second) {
    MoveData(ShareStorage(source.storage()), target.storage());
    Substitute(source.storage(), target.storage());
  }
  Overwrite(target, Clone(source));
  return true;
}

std::vector<at::Tensor> TensorCloner::sources() const {
  std::vector<at::Tensor> all;
  all.reserve(tensors_.size());
  for (const auto& [impl, pair] : tensors_) all.push_back(pair.source);
  return all;
}

void TensorCloner::OverwriteSources() {
  for (const auto& [impl, pair] : tensors_) Overwrite(pair.source, pair.clone);
}

WriteDetector::WriteDetector(const TensorCloner& cloner) {
  const auto& pairs = cloner.targets_.empty() ? cloner.tensors_ : cloner.targets_;
  watched_.reserve(pairs.size());
  for (const auto& [impl, pair] : pairs) {
    Watched& watched =
        watched_.emplace_back(pair.clone, pair.clone._version(), pair.clone.requires_grad());
    if (!IsPlain(pair.clone)) continue;
    watched.storage = pair.clone.storage();
    watched.original = pair.source.storage();
    // A CloneFinalizer may have written to the clone already; compare with its current bytes.
    if (Diverged(watched.storage, watched.original))
      watched.original = ShareStorage(watched.storage);
  }
}

bool WriteDetector::Written() const {
  return std::ranges::any_of(watched_, [](const Watched& watched) {
    const at::Tensor& clone = watched.clone;
    if (clone._version() != watched.version || clone.requires_grad() != watched.requires_grad ||
        clone.grad().defined()) {
      return true;
    }
    return watched.storage && (!clone.storage().is_alias_of(watched.storage) ||
                               Diverged(watched.storage, watched.original));
  });
}

}  // namespace torchd
