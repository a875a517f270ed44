// Keeps the registry in step with the model folders.
#pragma once

#include <atomic>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

#include "core/base/status.h"
#include "core/serving/planners.h"
#include "core/serving/registry.h"
#include "core/tensor/background_pool.h"
#include "server/bucket/bucket.h"
#include "server/repository/folder_sync.h"
#include "server/repository/model_folder.h"

namespace torchd {

// Thread-safe. The destructor waits for loads that have begun.
class Repository {
 public:
  struct Options {
    std::vector<std::filesystem::path> paths;
    absl::Duration poll_interval = absl::Seconds(1);  // zero turns watching off
    bool ready_when_any_serves = false;
    std::shared_ptr<S3> s3 = MakeS3();  // for sources in buckets
    FolderRole folder_role = FolderRole::kEdits;
  };

  // Adds every model of the folders and the store to the registry, as loading.
  static absl::StatusOr<std::unique_ptr<Repository>> Create(Registry& registry, Options options);
  ~Repository();

  // Loads those models and starts watching, in the background. REQUIRES: called once.
  void Start();

  // Whether the models that were there at the start are serving, unloaded or deleted. Once true
  // it stays true: a bad file that arrives later must not take the daemon out of service.
  bool Ready();

  // Blocks. `config` may be null.
  absl::StatusOr<ChangeResult> Load(const std::string& name, const ModelConfig* config,
                                    const ChangeOptions& options);

  // Blocks. Makes a version from an uploaded folder. If its config names a source in a bucket, the
  // newest checkpoint there that is not refused gives the weights.
  absl::StatusOr<ChangeResult> Upload(const std::string& name, const FolderContents& contents,
                                      const PushOptions& push, const ChangeOptions& options);

  // Blocks. It leaves the model's folder alone.
  absl::StatusOr<ChangeResult> Delete(const std::string& name, const ChangeOptions& options);

 private:
  struct Entry {
    Entry(std::shared_ptr<Model> shared, ModelLocation location, FolderRole role)
        : model(std::move(shared)), sync(*model, role), folder(std::move(location)) {}

    const std::shared_ptr<Model> model;
    FolderSync sync;                     // its Sync and Load need `mutex`
    std::atomic<bool> busy = false;      // a background load is queued or running
    std::atomic<bool> was_gone = false;  // a delete found no folder, which polls may have missed
    absl::Mutex mutex;                   // held from reading the folder until that has been applied
    ModelFolder folder ABSL_GUARDED_BY(mutex);
    absl::Time retry_at ABSL_GUARDED_BY(mutex) = absl::InfiniteFuture();
  };

  Repository(Registry& registry, Options options);

  // Adds the folders that are new. Carries on after a problem, and returns the first one.
  absl::Status Discover();
  bool TryToMove(const ModelLocation& location) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entry* Find(const std::string& name);
  std::vector<Entry*> Entries();
  void Sync(Entry& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(entry.mutex);
  absl::Status SyncFromBucket(Entry& entry, const FolderContents& contents) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(entry.mutex);
  static void ShowPassedOver(const Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(entry.mutex);
  void Watch();

  Registry& registry_;
  const Options options_;
  absl::Mutex mutex_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // never erased
  std::map<std::string, ModelLocation> locations_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Model>> initial_;
  std::atomic<size_t> initial_loads_left_ = 0;
  std::atomic<bool> ready_ = false;
  // When all the initial models first answered, in Unix nanoseconds.
  std::atomic<int64_t> answering_since_ = INT64_MAX;
  absl::Notification stopping_;
  BackgroundPool loaders_{"torchd-loader", 4};
  std::jthread watcher_;  // last, so that it is joined before the other members are destroyed
};

}  // namespace torchd
