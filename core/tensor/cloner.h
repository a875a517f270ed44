// Copy-on-write clones of a set of tensors that keep what the tensors share.
#pragma once

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/container/flat_hash_map.h"

namespace torchd {

// A storage with the same bytes, copied when either side first writes. The buffer leaves its scope,
// and the copy joins none.
//
// REQUIRES: the first call for a storage runs alone. If clones are used on several threads,
// `source` outlives them: LibTorch has a use-after-free when the last two holders write or die
// together.
c10::Storage ShareStorage(const c10::Storage& source);

// A leaf tensor with `layout`'s dtype, sizes, strides and offset, on `storage`.
at::Tensor ViewLike(const at::Tensor& layout, c10::Storage storage);

// Tensors that are one, or views of one storage, are so in the clones too. Clones are leaves with
// their source's requires_grad. ShareStorage's requirements apply. May throw.
class TensorCloner {
 public:
  // Clones of tensors on `source` will be on `replacement`.
  void Substitute(const c10::Storage& source, c10::Storage replacement);

  at::Tensor Clone(const at::Tensor& source);

 private:
  friend class WriteDetector;

  struct Pair {
    at::Tensor source;
    at::Tensor clone;
  };

  absl::flat_hash_map<const c10::StorageImpl*, c10::Storage> storages_;
  absl::flat_hash_map<const c10::TensorImpl*, Pair> tensors_;
};

// Tells whether any clone that a TensorCloner has made differs from its source.
// REQUIRES: nothing writes to the sources.
class WriteDetector {
 public:
  explicit WriteDetector(const TensorCloner& cloner);

  bool Written() const;

 private:
  struct Watched {
    at::Tensor source;
    at::Tensor clone;
    int64_t version;
    c10::Storage storage;
  };

  std::vector<Watched> watched_;
};

}  // namespace torchd
