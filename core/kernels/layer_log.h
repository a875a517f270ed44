#pragma once

#include "absl/container/flat_hash_set.h"

#include "core/kernels/layer.h"

namespace torchd {

// While this object lives, it notes the layers that its thread gives any values to multiply.
// REQUIRES: the thread has no other.
class LayerLog {
 public:
  LayerLog() { Current() = this; }
  LayerLog(const LayerLog&) = delete;
  LayerLog& operator=(const LayerLog&) = delete;
  ~LayerLog() { Current() = nullptr; }

  bool Has(const PackedLayer& layer) const { return layers_.contains(&layer); }

  // For layers.
  static void Note(const PackedLayer& layer) {
    if (Current() != nullptr) Current()->layers_.insert(&layer);
  }

 private:
  static LayerLog*& Current() {
    thread_local LayerLog* current = nullptr;
    return current;
  }

  absl::flat_hash_set<const PackedLayer*> layers_;
};

}  // namespace torchd
