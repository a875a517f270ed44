#include "core/format/arriving_file.h"

#include "core/base/status.h"

namespace torchd {

void ArrivingFile::Grow(SharedBytes start) {
  const absl::MutexLock lock(mutex_);
  start_.swap(start);
}

void ArrivingFile::Close() {
  const absl::MutexLock lock(mutex_);
  is_closed_ = true;
}

absl::Status ArrivingFile::ReadAt(uint64_t offset, std::span<char> out) const {
  ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
  const uint64_t end = offset + out.size();
  const auto is_decided = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return is_closed_ || start_->size() >= end;
  };
  absl::ReleasableMutexLock lock(mutex_, absl::Condition(&is_decided));
  const SharedBytes start = start_;
  lock.Release();
  if (start->size() < end) return absl::CancelledError("the file has stopped arriving");
  return start->ReadAt(offset, out);
}

}  // namespace torchd
