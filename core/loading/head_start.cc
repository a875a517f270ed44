#include "core/loading/head_start.h"

#include <array>
#include <utility>

#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr absl::Duration kLongestPause = absl::Seconds(5);

// If the work itself runs short of memory, it must not wait for itself to stop.
thread_local bool is_working_thread = false;

}  // namespace

bool HeadStart::HasStalled() const {
  return absl::Now() - absl::FromUnixNanos(progress_at_) > kLongestPause;
}

std::shared_ptr<ArrivingFile> HeadStart::Begin(std::string name, uint64_t size) {
  const absl::MutexLock lock(mutex_);
  if (size < kSmallestFile || is_stopping_) return nullptr;
  if (last_file_ != nullptr) last_file_->Close();
  last_file_ = std::make_shared<ArrivingFile>(size);
  ++unfinished_files_;
  pool_.Post([this, file = NamedBytes{std::move(name), last_file_}] {
    Work(file);
    const absl::MutexLock finished(mutex_);
    --unfinished_files_;
  });
  return last_file_;
}

void HeadStart::Work(const NamedBytes& file) {
  is_working_thread = true;
  // An upload that mostly names stored bytes closes the file before this much has arrived.
  std::array<char, 1> byte{};
  if (!file.bytes->ReadAt(kSmallestFile - 1, byte).ok()) return;
  absl::ReleasableMutexLock lock(mutex_);
  if (is_stopping_) return;
  const std::shared_ptr<EarlyWeights> weights = weights_;
  lock.Release();

  // The loader meets any other failure again, and reports it.
  if (absl::IsResourceExhausted(CatchErrors(
          [&] { return weights->Read(file, [this] { return is_stopping_.load(); }); }))) {
    const absl::MutexLock giving_up(mutex_);
    is_stopping_ = true;
    weights_ = nullptr;
  }
}

std::shared_ptr<EarlyWeights> HeadStart::Stop() {
  const absl::MutexLock lock(mutex_);
  is_stopping_ = true;
  if (last_file_ != nullptr) std::exchange(last_file_, nullptr)->Close();
  const auto is_idle = [this]()
                           ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return unfinished_files_ == 0; };
  mutex_.Await(absl::Condition(&is_idle));
  return std::move(weights_);
}

std::shared_ptr<HeadStart> HeadStarts::TryStart(const VersionFiles& files, const Version& current,
                                                const FitOptions& asked) {
  const absl::MutexLock lock(mutex_);
  // The memory budget does not cover other devices.
  if (!running_.expired() || !current.config->device.starts_with("cpu")) return nullptr;
  auto head_start = std::make_shared<HeadStart>(
      std::make_unique<EarlyWeights>(files, ExpectedForm(current, asked)), pool_);
  running_ = head_start;
  return head_start;
}

void HeadStarts::FreeMemory() {
  if (is_working_thread) return;
  absl::ReleasableMutexLock lock(mutex_);
  const std::shared_ptr<HeadStart> running = running_.lock();
  lock.Release();
  if (running != nullptr) running->Stop();
}

void HeadStarts::DropIfStalled() {
  absl::ReleasableMutexLock lock(mutex_);
  const std::shared_ptr<HeadStart> running = running_.lock();
  const bool has_stalled = running != nullptr && running->HasStalled();
  if (has_stalled) running_.reset();
  lock.Release();
  if (has_stalled) running->Stop();
}

}  // namespace torchd
