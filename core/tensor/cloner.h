// Copy-on-write clones of a set of tensors that keep what the tensors share.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace torchd {

// A storage with the same bytes, copied when either side first writes. The buffer leaves its scope,
// and the copy joins none.
//
// REQUIRES: the first call for a storage runs alone. If clones are used on several threads,
// `source` outlives them: LibTorch has a use-after-free when the last two holders write or die
// together.
c10::Storage ShareStorage(const c10::Storage& source);

// A leaf tensor with `layout`'s dtype, sizes, strides and offset, on `storage` and its device.
at::Tensor ViewLike(const at::Tensor& layout, c10::Storage storage);

// Whether the two would be one tensor if they had one storage.
bool SameLayout(const at::Tensor& a, const at::Tensor& b);

// Tensors that are one, or views of one storage, are so in the clones too. Clones are leaves with
// their source's requires_grad and kind. ShareStorage's requirements apply. May throw.
class TensorCloner {
 public:
  TensorCloner() = default;

  // Puts every clone on `device`.
  explicit TensorCloner(c10::Device device) : device_(device) {}

  // Clones of tensors on `source` will be on `replacement`.
  void Substitute(const c10::Storage& source, c10::Storage replacement);

  at::Tensor Clone(const at::Tensor& source);

  // Turns `target` itself into a clone, for all who hold it. If it is laid out as `source` is, its
  // views follow. Returns false if it is a clone of another tensor already, or a source's alias.
  bool CloneInto(const at::Tensor& source, const at::Tensor& target);

  // Turns each source so far into its clone. REQUIRES: no other call follows.
  void OverwriteSources();

 private:
  friend class WriteDetector;

  struct Pair {
    at::Tensor source;
    at::Tensor clone;
  };

  std::optional<c10::Device> device_;
  absl::flat_hash_map<const c10::StorageImpl*, c10::Storage> storages_;  // by the source's
  absl::flat_hash_map<const c10::TensorImpl*, Pair> tensors_;            // by source
  absl::flat_hash_map<const c10::TensorImpl*, Pair> targets_;            // by clone
  absl::flat_hash_set<const c10::StorageImpl*> reused_;                  // targets' storages
};

// Tells whether any clone that a TensorCloner has made, all by Clone or all by CloneInto, has
// changed since.
// REQUIRES: nothing writes to the sources.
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
