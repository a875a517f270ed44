#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/format/derived_source.h"

namespace torchd {

// Local copies of one model's files, by digest. A copy lasts while it is open or wanted.
// Thread-safe.
class BlobCache {
 public:
  // Returns the cached copy, or calls `fetch`. Concurrent calls for one digest fetch only once.
  absl::StatusOr<SharedBytes> Get(const std::string& digest,
                                  absl::FunctionRef<absl::StatusOr<SharedBytes>()> fetch);

  // Null if there is no copy.
  SharedBytes Find(const std::string& digest);
  void Add(const std::string& digest, const SharedBytes& bytes);
  void Want(const std::set<std::string>& digests);

 private:
  absl::Mutex mutex_;
  absl::CondVar fetched_;
  std::set<std::string> being_fetched_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::weak_ptr<const ByteSource>> copies_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, SharedBytes> wanted_ ABSL_GUARDED_BY(mutex_);  // null until it is fetched
};

}  // namespace torchd
