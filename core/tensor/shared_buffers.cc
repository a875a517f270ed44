#include "core/tensor/shared_buffers.h"

#include <string_view>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "core/format/checksum.h"
#include "core/tensor/cloner.h"

namespace torchd {
namespace {

constexpr size_t kSmallestDeduplicated = size_t{16} << 10U;

struct LiveBuffers {
  absl::Mutex mutex;
  absl::flat_hash_map<uint64_t, std::weak_ptr<const c10::Storage>> by_checksum
      ABSL_GUARDED_BY(mutex);
};

LiveBuffers& TheLiveBuffers() {
  static absl::NoDestructor<LiveBuffers> buffers;
  return *buffers;
}

std::string_view BytesIn(const c10::Storage& storage) {
  return {static_cast<const char*>(storage.data()), storage.nbytes()};
}

void ForgetIfDead(uint64_t checksum) {
  LiveBuffers& live = TheLiveBuffers();
  const absl::MutexLock lock(live.mutex);
  const auto found = live.by_checksum.find(checksum);
  if (found != live.by_checksum.end() && found->second.expired()) live.by_checksum.erase(found);
}

}  // namespace

SharedBuffer Deduplicated(c10::Storage storage) {
  ShareStorage(storage);  // a storage's first lazy clone must not race with another
  if (!storage.device().is_cpu() || storage.nbytes() < kSmallestDeduplicated)
    return std::make_shared<const c10::Storage>(std::move(storage));

  const uint64_t checksum = ChecksumOf(BytesIn(storage));
  SharedBuffer own(new c10::Storage(std::move(storage)), [checksum](const c10::Storage* unused) {
    ForgetIfDead(checksum);
    delete unused;
  });
  SharedBuffer earlier;
  {
    LiveBuffers& live = TheLiveBuffers();
    const absl::MutexLock lock(live.mutex);
    std::weak_ptr<const c10::Storage>& entry = live.by_checksum[checksum];
    earlier = entry.lock();
    if (earlier == nullptr) entry = own;
  }
  return earlier != nullptr && BytesIn(*earlier) == BytesIn(*own) ? earlier : own;
}

}  // namespace torchd
