#pragma once

#include "absl/container/flat_hash_map.h"

#include "core/kernels/layer.h"

namespace torchd {

// While this object lives, it counts about how many multiplications each layer does on its thread.
// REQUIRES: the thread has no other.
class LayerLog {
 public:
  LayerLog() { Current() = this; }
  LayerLog(const LayerLog&) = delete;
  LayerLog& operator=(const LayerLog&) = delete;
  ~LayerLog() { Current() = nullptr; }

  int64_t WorkOf(const PackedLayer& layer) const {
    const auto found = work_.find(&layer);
    return found != work_.end() ? found->second : 0;
  }

  // For layers.
  static void Note(const PackedLayer& layer, int64_t multiplications) {
    if (Current() != nullptr) Current()->work_[&layer] += multiplications;
  }

 private:
  static LayerLog*& Current() {
    thread_local LayerLog* current = nullptr;
    return current;
  }

  absl::flat_hash_map<const PackedLayer*, int64_t> work_;
};

}  // namespace torchd
