// Keeps equal buffers of weights in memory once, across all versions and models.
#pragma once

#include <c10/core/Storage.h>

#include <cstddef>
#include <memory>

#include "absl/container/flat_hash_set.h"

namespace torchd {

// Nothing may write to the storage. Any thread may pass it to ShareStorage.
using SharedBuffer = std::shared_ptr<const c10::Storage>;

// A live buffer that has the same bytes as `storage`, or else `storage` itself. The caller has done
// the work of making the bytes either way, so timing tells it next to nothing about other models.
// Thread-safe. May throw. REQUIRES: no other thread uses `storage`.
SharedBuffer Deduplicated(c10::Storage storage);

// Adds up buffers, and counts a shared buffer once.
class Footprint {
 public:
  void Add(const c10::Storage& storage) {
    if (addresses_.insert(storage.data()).second) bytes_ += storage.nbytes();
  }
  size_t bytes() const { return bytes_; }

 private:
  absl::flat_hash_set<const void*> addresses_;
  size_t bytes_ = 0;
};

}  // namespace torchd
