// Lets one thread find what another has made and still holds.
#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace torchd {

// Keeps nothing alive: an item can be found for as long as something else holds it. Thread-safe.
// REQUIRES: a key is used for one type of item.
class Memo {
 public:
  // Null if there is no such item.
  template <typename Item>
  std::shared_ptr<const Item> Find(const std::string& key) const {
    const absl::MutexLock lock(mutex_);
    const auto found = items_.find(key);
    return found != items_.end() ? std::static_pointer_cast<const Item>(found->second.lock())
                                 : nullptr;
  }

  void Note(const std::string& key, const std::shared_ptr<const void>& item) {
    const absl::MutexLock lock(mutex_);
    items_[key] = item;
    if (items_.size() < purge_at_) return;
    absl::erase_if(items_, [](const auto& entry) { return entry.second.expired(); });
    purge_at_ = 2 * items_.size();
  }

  // Lets the item under `key`, if there is one, be found under `alias` too, unless that is taken.
  void Alias(const std::string& key, const std::string& alias) {
    if (const auto item = Find<void>(key); item != nullptr && Find<void>(alias) == nullptr)
      Note(alias, item);
  }

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::weak_ptr<const void>> items_ ABSL_GUARDED_BY(mutex_);
  size_t purge_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace torchd
