// Saves parsing a text again. The store's files are still read each time, so damage is noticed.

#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/linked_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"

namespace torchd {

// Remembers the `capacity` texts that were used last. Thread-safe.
template <typename Record, absl::StatusOr<Record> (*parse)(std::string_view), size_t capacity>
class ParseCache {
 public:
  absl::StatusOr<std::shared_ptr<const Record>> Parse(std::string_view text) {
    {
      const absl::MutexLock lock(mutex_);
      if (auto known = records_.extract(text); !known.empty())
        return records_.insert(std::move(known)).position->second;
    }
    ABSL_ASSIGN_OR_RETURN(Record record, parse(text));
    return Note(text, std::move(record));
  }

  // REQUIRES: parsing `text` would give `record`.
  std::shared_ptr<const Record> Note(std::string_view text, Record record) {
    auto shared = std::make_shared<const Record>(std::move(record));
    const absl::MutexLock lock(mutex_);
    records_[std::string(text)] = shared;
    if (records_.size() > capacity) records_.pop_front();
    return shared;
  }

 private:
  absl::Mutex mutex_;
  absl::linked_hash_map<std::string, std::shared_ptr<const Record>> records_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace torchd
