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

  void Trace(uint64_t offset, uint64_t size, std::vector<Origin>& origins) const override {
    source_->Trace(start_ + offset, size, origins);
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
    for (const Origin& part : PartsOf(offset, out.size())) {
      ABSL_RETURN_IF_ERROR(part.source->ReadAt(part.offset, out.first(part.size)));
      out = out.subspan(part.size);
    }
    return absl::OkStatus();
  }

  void Trace(uint64_t offset, uint64_t size, std::vector<Origin>& origins) const override {
    for (const Origin& part : PartsOf(offset, size))
      part.source->Trace(part.offset, part.size, origins);
  }

 private:
  std::vector<Origin> PartsOf(uint64_t offset, uint64_t size) const {
    std::vector<Origin> parts;
    const uint64_t end = offset + size;
    for (auto i = std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1; offset < end;
         offset = starts_[++i]) {
      if (const uint64_t count = std::min(end, starts_[i + 1]) - offset; count > 0)
        parts.push_back({pieces_[i].get(), offset - starts_[i], count});
    }
    return parts;
  }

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

absl::StatusOr<bool> HaveSameBytes(const ByteSource& a, const ByteSource& b) {
  if (a.size() != b.size()) return false;
  // Small enough to stay in a core's cache.
  const size_t step = std::min<uint64_t>(a.size(), size_t{128} << 10U);
  std::string first;
  std::string second;
  for (uint64_t offset = 0; offset < a.size() && first == second; offset += step) {
    first.resize(std::min<uint64_t>(step, a.size() - offset));
    second.resize(first.size());
    ABSL_RETURN_IF_ERROR(a.ReadAt(offset, first));
    ABSL_RETURN_IF_ERROR(b.ReadAt(offset, second));
  }
  return first == second;
}

absl::Status CheckRange(const ByteSource& source, uint64_t offset, uint64_t count) {
  if (offset <= source.size() && count <= source.size() - offset) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat(count, " bytes at byte ", offset, " pass the end, at byte ", source.size()));
}

}  // namespace torchd
