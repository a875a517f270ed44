#include "core/store/transient_store.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "absl/synchronization/mutex.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/format/derived_source.h"
#include "core/store/scratch_blob.h"

namespace torchd {
namespace {

constexpr size_t kMaxTransientEvents = 1024;

class TransientStore final : public Store {
 public:
  StoreKind kind() const override { return StoreKind::kTransient; }

  absl::Status CheckChangeable() override {
    return FailedPrecondition(
        "torchd runs with --read-only, so a model changes only with its folder");
  }

  absl::StatusOr<std::vector<std::string>> ListModels() override {
    const absl::MutexLock lock(mutex_);
    return NamesOf(std::views::keys(models_));
  }

  absl::StatusOr<Manifest> ReadManifest(std::string_view model) override {
    return Find(model)->manifest;
  }

  absl::StatusOr<std::shared_ptr<const Manifest>> KnownManifest(std::string_view model) override {
    const std::shared_ptr<const Kept> kept = Find(model);
    return std::shared_ptr<const Manifest>(kept, &kept->manifest);
  }

  absl::StatusOr<VersionRecord> ReadRecord(std::string_view model, int64_t number) override {
    const std::shared_ptr<const Kept> kept = Find(model);
    if (!kept->records.contains(number)) return NotFound("version ", number, " has been removed");
    return kept->records.at(number);
  }

  absl::StatusOr<std::unique_ptr<ByteSource>> OpenBlob(std::string_view model,
                                                       const std::string& blob) override {
    const std::shared_ptr<const Kept> kept = Find(model);
    if (!kept->blobs.contains(blob)) return NotFound("its files have been removed");
    return Reopen(kept->blobs.at(blob));
  }

  absl::StatusOr<std::unique_ptr<StagedBlob>> Stage(std::string name) override {
    return StageInScratch(std::move(name));
  }

  absl::Status Apply(std::string_view model, const Commit& commit) override {
    Kept next = *Find(model);
    if (commit.manifest.generation != next.manifest.generation + 1)
      return absl::AbortedError("the stored manifest has changed since it was read");
    next.manifest = commit.manifest;
    if (commit.new_version != nullptr)
      next.records[commit.new_version->number] = *commit.new_version;
    for (StagedBlob* blob : commit.blobs) {
      ABSL_ASSIGN_OR_RETURN(next.blobs[blob->Finish().sha256], blob->Open());
    }
    next.events.insert(next.events.end(), commit.events.begin(), commit.events.end());
    KeepLast(kMaxTransientEvents, next.events);
    DropUnused(next);
    const absl::MutexLock lock(mutex_);
    models_[std::string(model)] = std::make_shared<const Kept>(std::move(next));
    return absl::OkStatus();
  }

  // Apply's outcome is always known, and it leaves no unused files.
  absl::Status Settle(std::string_view /*model*/) override { return absl::OkStatus(); }
  absl::Status Sweep(std::string_view /*model*/) override { return absl::OkStatus(); }

  absl::StatusOr<std::vector<Event>> ReadEvents(std::string_view model, size_t count) override {
    std::vector<Event> events = Find(model)->events;
    KeepLast(count, events);
    return events;
  }

 private:
  struct Kept {
    Manifest manifest;
    std::map<int64_t, VersionRecord> records;
    std::map<std::string, SharedBytes> blobs;  // by digest
    std::vector<Event> events;
  };

  static void DropUnused(Kept& kept) {
    std::erase_if(kept.records, [&](const auto& entry) {
      return std::ranges::count(kept.manifest.versions, entry.first) == 0;
    });
    std::set<std::string> named;
    for (const auto& [number, record] : kept.records) named.merge(record.blobs());
    const std::set<std::string> used = BlobsToKeep(named, kept.manifest);
    std::erase_if(kept.blobs, [&](const auto& entry) { return !used.contains(entry.first); });
  }

  std::shared_ptr<const Kept> Find(std::string_view model) const {
    const absl::MutexLock lock(mutex_);
    const auto found = models_.find(model);
    return found != models_.end() ? found->second : std::make_shared<const Kept>();
  }

  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<const Kept>, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Store> MakeTransientStore() { return std::make_unique<TransientStore>(); }

}  // namespace torchd
