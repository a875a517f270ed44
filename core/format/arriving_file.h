#pragma once

#include <cstdint>
#include <span>

#include "absl/synchronization/mutex.h"

#include "core/format/derived_source.h"

namespace torchd {

// A file that is still being received. A read waits for its bytes. Thread-safe.
class ArrivingFile final : public ByteSource {
 public:
  explicit ArrivingFile(uint64_t size) : size_(size) {}

  // `start` is all of the file that has arrived.
  void Grow(SharedBytes start);
  // From now on, a read of bytes that have not arrived is CANCELLED.
  void Close();

  uint64_t size() const override { return size_; }
  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override;

 private:
  const uint64_t size_;
  mutable absl::Mutex mutex_;
  SharedBytes start_ ABSL_GUARDED_BY(mutex_) = StringSource("");
  bool is_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace torchd
