#include "core/format/derived_source.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

#include "core/base/status.h"

namespace torchd {
namespace {

class SliceSource final : public ByteSource {
 public:
  SliceSource(SharedBytes source, uint64_t start, uint64_t size)
      : source_(std::move(source)), start_(start), size_(size) {}

  uint64_t size() const override { return size_; }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
    return source_->ReadAt(start_ + offset, out);
  }

 private:
  const SharedBytes source_;
  const uint64_t start_;
  const uint64_t size_;
};

class JoinedSource final : public ByteSource {
 public:
  explicit JoinedSource(std::vector<SharedBytes> pieces) : pieces_(std::move(pieces)) {
    for (const SharedBytes& piece : pieces_) starts_.push_back(starts_.back() + piece->size());
  }

  uint64_t size() const override { return starts_.back(); }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
    for (auto i = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1; !out.empty();
         ++i) {
      const size_t count = std::min<uint64_t>(out.size(), starts_[i + 1] - offset);
      ABSL_RETURN_IF_ERROR(pieces_[i]->ReadAt(offset - starts_[i], out.first(count)));
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  const std::vector<SharedBytes> pieces_;
  std::vector<uint64_t> starts_ = {0};  // each piece's offset, then the total size
};

class DeferredSource final : public ByteSource {
 public:
  DeferredSource(uint64_t size, std::function<absl::StatusOr<std::string>()> make)
      : size_(size), make_(std::move(make)) {}

  uint64_t size() const override { return size_; }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    ABSL_RETURN_IF_ERROR(CheckRange(*this, offset, out.size()));
    const absl::MutexLock lock(mutex_);
    if (!bytes_) {
      ABSL_ASSIGN_OR_RETURN(bytes_, make_());
    }
    bytes_->copy(out.data(), out.size(), offset);
    if (offset + out.size() == size_) bytes_.reset();
    return absl::OkStatus();
  }

 private:
  const uint64_t size_;
  const std::function<absl::StatusOr<std::string>()> make_;
  mutable absl::Mutex mutex_;
  mutable std::optional<std::string> bytes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

SharedBytes Slice(SharedBytes source, uint64_t offset, uint64_t size) {
  return std::make_shared<SliceSource>(std::move(source), offset, size);
}

std::unique_ptr<ByteSource> Reopen(SharedBytes source) {
  const uint64_t size = source->size();
  return std::make_unique<SliceSource>(std::move(source), 0, size);
}

SharedBytes Concatenate(std::vector<SharedBytes> pieces) {
  return std::make_shared<JoinedSource>(std::move(pieces));
}

SharedBytes Deferred(uint64_t size, std::function<absl::StatusOr<std::string>()> make) {
  return std::make_shared<DeferredSource>(size, std::move(make));
}

absl::Status CheckRange(const ByteSource& source, uint64_t offset, uint64_t count) {
  if (offset <= source.size() && count <= source.size() - offset) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat(count, " bytes at byte ", offset, " pass the end, at byte ", source.size()));
}

}  // namespace torchd
