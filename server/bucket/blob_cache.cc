#include "server/bucket/blob_cache.h"

namespace torchd {

absl::StatusOr<SharedBytes> BlobCache::Get(const std::string& digest,
                                           absl::FunctionRef<absl::StatusOr<SharedBytes>()> fetch) {
  {
    const absl::MutexLock lock(mutex_);
    while (being_fetched_.contains(digest)) fetched_.Wait(&mutex_);
    if (const auto copy = copies_.find(digest); copy != copies_.end()) {
      if (SharedBytes bytes = copy->second.lock()) return bytes;
    }
    being_fetched_.insert(digest);
  }
  absl::StatusOr<SharedBytes> bytes = fetch();
  if (bytes.ok()) Add(digest, *bytes);
  const absl::MutexLock lock(mutex_);
  being_fetched_.erase(digest);
  fetched_.SignalAll();
  return bytes;
}

SharedBytes BlobCache::Find(const std::string& digest) {
  const absl::MutexLock lock(mutex_);
  const auto copy = copies_.find(digest);
  return copy != copies_.end() ? copy->second.lock() : nullptr;
}

void BlobCache::Add(const std::string& digest, const SharedBytes& bytes) {
  const absl::MutexLock lock(mutex_);
  copies_[digest] = bytes;
  if (wanted_.contains(digest)) wanted_[digest] = bytes;
}

void BlobCache::Want(const std::set<std::string>& digests) {
  std::map<std::string, SharedBytes> wanted;  // freeing a large file is slow, so not under the lock
  const absl::MutexLock lock(mutex_);
  for (const std::string& digest : digests) wanted[digest] = copies_[digest].lock();
  wanted_.swap(wanted);
  std::erase_if(copies_, [](const auto& copy) { return copy.second.expired(); });
}

}  // namespace torchd
