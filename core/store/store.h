// Durable versions: put a blob, read one, and compare-and-swap a manifest.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/format/sha256.h"
#include "core/store/records.h"

namespace torchd {

// A file being written to the store. If destroyed uncommitted, it leaves nothing behind. Not
// thread-safe.
class StagedBlob {
 public:
  virtual ~StagedBlob() = default;

  // REQUIRES: Finish has not been called.
  absl::Status Append(std::string_view bytes);

  // The first call ends the writing.
  const StoredFile& Finish();

  // Takes over the SHA-256 of the bytes so far. The blob is then only scratch space: it goes on
  // taking bytes without hashing them, and cannot be committed.
  Sha256 TakeHash() {
    is_hashing_ = false;
    return std::move(hash_);
  }

  // A hint that the blob is about to be committed, so it may go to the disk meanwhile.
  virtual void StartSync() {}
  uint64_t size() const { return file_.size; }

  virtual absl::StatusOr<std::unique_ptr<ByteSource>> Open() const = 0;

 protected:
  explicit StagedBlob(std::string name) : file_{.name = std::move(name)} {}

 private:
  virtual absl::Status Write(std::string_view bytes) = 0;

  Sha256 hash_;
  bool is_hashing_ = true;
  StoredFile file_;
};

struct Commit {
  Manifest manifest;  // one generation after the stored one
  std::vector<Event> events;
  const VersionRecord* new_version = nullptr;
  std::vector<StagedBlob*> blobs;  // from this store's Stage
};

enum class StoreKind : uint8_t {
  kOwn,
  kShared,     // other daemons commit to it too
  kTransient,  // it only mirrors the model folders, while the daemon runs
};

// Thread-safe, but a model's commits must not overlap. `model` is a name that CheckModelName
// accepts.
class Store {
 public:
  virtual ~Store() = default;

  virtual StoreKind kind() const { return StoreKind::kOwn; }

  // Whether the store answered when it was last tried. Never blocks.
  virtual bool is_reachable() const { return true; }

  // Fails if the store cannot accept a user's change now.
  virtual absl::Status CheckChangeable() { return absl::OkStatus(); }

  virtual absl::StatusOr<std::vector<std::string>> ListModels() = 0;

  // A model that was never committed has a default Manifest.
  virtual absl::StatusOr<Manifest> ReadManifest(std::string_view model) = 0;
  // The same, but without asking a remote store again.
  virtual absl::StatusOr<std::shared_ptr<const Manifest>> KnownManifest(std::string_view model) = 0;
  // The record as it was committed.
  virtual absl::StatusOr<VersionRecord> ReadRecord(std::string_view model, int64_t number) = 0;

  // Changes if the number comes to name another record, as when a bucket is restored from a backup
  // under a running daemon. Does not block.
  virtual std::string RecordTag(std::string_view /*model*/, int64_t /*number*/) { return ""; }
  // The record after WithAppliedConfig.
  absl::StatusOr<VersionRecord> ReadVersion(std::string_view model, int64_t number);
  virtual absl::StatusOr<std::unique_ptr<ByteSource>> OpenBlob(std::string_view model,
                                                               const std::string& blob) = 0;
  virtual absl::StatusOr<uint64_t> SizeOfBlob(std::string_view model, const std::string& blob);

  virtual absl::StatusOr<std::unique_ptr<StagedBlob>> Stage(std::string name) = 0;

  // OK means on disk. UNKNOWN means that it may or may not have taken effect: read the manifest.
  // After any other error nothing has changed; ABORTED means that the generation was wrong.
  virtual absl::Status Apply(std::string_view model, const Commit& commit) = 0;

  // Call after Apply gave UNKNOWN. OK means that the manifest which ReadManifest gives is on disk.
  virtual absl::Status Settle(std::string_view model) = 0;

  // Removes the records and blobs that the manifest no longer refers to. Removes nothing if any
  // record is unreadable. Open blobs stay readable. Must not overlap a commit to the model.
  virtual absl::Status Sweep(std::string_view model) = 0;

  // The last `count` events or all that are kept, the oldest first.
  virtual absl::StatusOr<std::vector<Event>> ReadEvents(std::string_view model, size_t count) = 0;
};

// A model's name is also a folder's name and a metric's label.
absl::Status CheckModelName(std::string_view name);

}  // namespace torchd
