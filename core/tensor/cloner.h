// Copy-on-write clones of a set of tensors, preserving the aliasing among them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace torchd {

// A copy-on-write clone of `source`. The shared buffer is detached from its scope, and the copy
// that the first write makes belongs to no scope.
//
// REQUIRES: the first call for a storage does not race with another call. If clones are used on
// several threads, `source` outlives them: LibTorch has a use-after-free when the last two holders
// write or are destroyed at the same time.
c10::Storage ShareStorage(const c10::Storage& source);

// Frees a storage's memory and keeps its size. Its tensors can still be viewed and described, but
// reading their values throws.
void Hollow(const c10::Storage& storage);
bool IsHollow(const c10::Storage& storage);

// A leaf tensor with `layout`'s dtype, sizes, strides and offset, on `storage` and its device.
at::Tensor ViewLike(const at::Tensor& layout, c10::Storage storage);

// Whether `a` and `b` would be the same tensor if they had the same storage.
bool SameLayout(const at::Tensor& a, const at::Tensor& b);

// Identical tensors get identical clones, and views of one storage get views of one storage. Clones
// are leaves with their source's requires_grad and kind. ShareStorage's requirements apply. May
// throw.
class TensorCloner {
 public:
  TensorCloner() = default;

  explicit TensorCloner(c10::Device device) : device_(device) {}

  // Clones of tensors on `source` will be on `replacement`.
  void Substitute(const c10::Storage& source, c10::Storage replacement);

  at::Tensor Clone(const at::Tensor& source);

  // Makes `target` a clone of `source`, in place. If both have the same layout, existing views of
  // `target` change too. Returns false if `target` aliases `source` or is another tensor's clone.
  bool CloneInto(const at::Tensor& source, const at::Tensor& target);

  // The tensors that have been cloned.
  std::vector<at::Tensor> sources() const;

  // Overwrites each source tensor with its clone, in place. REQUIRES: no other call follows.
  void OverwriteSources();

 private:
  friend class WriteDetector;

  struct Pair {
    at::Tensor source;
    at::Tensor clone;
  };

  std::optional<c10::Device> device_;
  absl::flat_hash_map<const c10::StorageImpl*, c10::Storage> storages_;  // by source
  absl::flat_hash_map<const c10::TensorImpl*, Pair> tensors_;            // by source
  absl::flat_hash_map<const c10::TensorImpl*, Pair> targets_;            // by clone
  absl::flat_hash_set<const c10::StorageImpl*> reused_;                  // targets' storages
};

// Detects writes to the clones that a TensorCloner has made.
// REQUIRES: the cloner used only Clone, or only CloneInto; nothing writes to the sources.
class WriteDetector {
 public:
  explicit WriteDetector(const TensorCloner& cloner);

  bool Written() const;

 private:
  struct Watched {
    at::Tensor clone;
    int64_t version;
    bool requires_grad;
    c10::Storage storage;
    c10::Storage original;
  };

  std::vector<Watched> watched_;
};

}  // namespace torchd
