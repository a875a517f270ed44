// Works on an upload's tensors in the background, as they arrive.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

#include "core/format/arriving_file.h"
#include "core/loading/early_weights.h"
#include "core/tensor/background_pool.h"

namespace torchd {

// For one upload. Thread-safe. The destructor stops the work and waits for that.
class HeadStart {
 public:
  // A smaller file is not worth a thread.
  static constexpr uint64_t kSmallestFile = uint64_t{4} << 20U;

  // REQUIRES: `pool` has one thread, and outlives this.
  HeadStart(std::unique_ptr<EarlyWeights> weights, BackgroundPool& pool)
      : pool_(pool), weights_(std::move(weights)) {}
  HeadStart(const HeadStart&) = delete;
  HeadStart& operator=(const HeadStart&) = delete;
  ~HeadStart() { Stop(); }

  // Starts on the upload's next file, which the caller then grows and closes. Null if the file is
  // small, or if the work has stopped.
  std::shared_ptr<ArrivingFile> Begin(std::string name, uint64_t size);

  // To be called for each message of the upload, and after the last one.
  void NoteProgress() { progress_at_ = absl::GetCurrentTimeNanos(); }
  void NoteReceived() { progress_at_ = INT64_MAX; }
  bool HasStalled() const;

  // Stops after the current layer, and returns what has been done. Null if that has been taken
  // already, or was freed because memory was short.
  std::shared_ptr<EarlyWeights> Stop();

 private:
  void Work(const NamedBytes& file);

  BackgroundPool& pool_;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<int64_t> progress_at_ = absl::GetCurrentTimeNanos();
  absl::Mutex mutex_;
  std::shared_ptr<EarlyWeights> weights_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<ArrivingFile> last_file_ ABSL_GUARDED_BY(mutex_);
  int unfinished_files_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Gives one upload at a time a head start, so that slow clients together hold at most one model's
// worth of memory. Thread-safe. REQUIRES: it outlives the head starts.
class HeadStarts {
 public:
  // For new weights of the model that `files` and `current` belong to. Null if another upload has
  // the head start. `asked` are the push's options.
  std::shared_ptr<HeadStart> TryStart(const VersionFiles& files, const Version& current,
                                      const FitOptions& asked);

  // Frees what the upload's head start holds. The upload goes on without it.
  void FreeMemory();
  // Does the same if the upload has stalled, and lets another upload have a head start.
  void DropIfStalled();

 private:
  absl::Mutex mutex_;
  std::weak_ptr<HeadStart> running_ ABSL_GUARDED_BY(mutex_);
  BackgroundPool pool_{"torchd-early", 1};
};

}  // namespace torchd
