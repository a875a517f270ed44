#include "core/store/local_store.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <set>
#include <system_error>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/store/disk_reserve.h"
#include "core/store/event_log.h"
#include "core/store/parse_cache.h"
#include "core/tensor/background_pool.h"

namespace torchd {
namespace {

using Path = std::filesystem::path;
using enum FileSystem::Mode;

constexpr std::string_view kStagedPrefix = "torchd-staged-";
constexpr uint64_t kSlowToRemove = uint64_t{32} << 20U;
constexpr const char* kManifest = "manifest.json";
constexpr const char* kNextManifest = "manifest.json.new";

// The spare is removed before a commit and rewritten after, so it may be torn but is never stale.
constexpr const char* kSpareManifest = "manifest.spare.json";

// A file error here is the daemon's fault, so the status code must not blame the caller.
absl::Status StoreError(const absl::Status& status) {
  if (status.ok()) return status;
  return {absl::IsResourceExhausted(status) ? status.code() : absl::StatusCode::kInternal,
          absl::StrCat("in the state folder: ", status.message())};
}

// For a file that a manifest refers to: a missing or damaged file is DATA_LOSS. The errors that
// report damage (EIO, EBADMSG and EUCLEAN) arrive as UNKNOWN.
absl::Status StoredFileError(const absl::Status& status) {
  const absl::Status error = StoreError(status);
  const bool is_lost =
      absl::IsNotFound(status) || absl::IsUnknown(status) || absl::IsDataLoss(status);
  return is_lost ? DataLoss(error.message()) : error;
}

bool IsFolder(const Path& path) {
  std::error_code error;
  return std::filesystem::is_directory(path, error);
}

std::string RecordName(int64_t number) { return absl::StrCat(number, ".json"); }

class LocalBlob final : public StagedBlob {
 public:
  LocalBlob(FileSystem& files, Path path, std::unique_ptr<WritableFile> writer, std::string name)
      : StagedBlob(std::move(name)),
        files_(files),
        path_(std::move(path)),
        writer_(std::move(writer)) {}
  ~LocalBlob() override {
    if (!placed_) files_.Remove(path_).IgnoreError();  // the next start-up tries again
  }

  absl::StatusOr<std::unique_ptr<ByteSource>> Open() const override {
    auto source = files_.OpenForReading(path_);
    if (!source.ok()) return StoreError(source.status());
    return source;
  }

  void StartSync() override { writer_->StartSync(); }

  // Overwrites any blob with the same digest, which repairs a damaged copy.
  absl::Status PlaceIn(const Path& folder) {
    ABSL_RETURN_IF_ERROR(writer_->Sync());
    ABSL_RETURN_IF_ERROR(files_.Rename(path_, folder / Finish().sha256));
    placed_ = true;
    return absl::OkStatus();
  }

 private:
  absl::Status Write(std::string_view bytes) override { return StoreError(writer_->Append(bytes)); }

  FileSystem& files_;
  const Path path_;
  const std::unique_ptr<WritableFile> writer_;
  bool placed_ = false;
};

class LocalStore final : public Store {
 public:
  LocalStore(Path root, std::shared_ptr<FileSystem> files, std::unique_ptr<FileLock> lock)
      : root_(std::move(root)),
        files_(std::move(files)),
        lock_(std::move(lock)),
        reserve_(*files_, root_ / "reserve") {}

  absl::Status Recover() {
    ABSL_ASSIGN_OR_RETURN(const auto staged, files_->List(root_ / "staging"));
    for (const std::string& name : staged) {
      if (name.starts_with(kStagedPrefix)) {
        ABSL_RETURN_IF_ERROR(files_->Remove(root_ / "staging" / name));
      }
    }
    ABSL_ASSIGN_OR_RETURN(const auto models, ListModels());
    for (const std::string& model : models) {
      RepairManifests(model);
      // A damaged model is reported when it is loaded; a newer format stops everything.
      if (absl::Status swept = Sweep(model); absl::IsFailedPrecondition(swept)) return swept;
    }
    reserve_.Fill().IgnoreError();  // a full disk must not stop the start; the next push says so
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> ListModels() override {
    ABSL_ASSIGN_OR_RETURN(std::vector<std::string> names, files_->List(root_ / "store"));
    std::erase_if(names, [&](const std::string& name) {
      return !CheckModelName(name).ok() || IsStrayFile(name) ||
             (Lacks(name, kManifest) && !HadACommit(name));
    });
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<Manifest> ReadManifest(std::string_view model) override {
    ABSL_ASSIGN_OR_RETURN(const auto manifest, KnownManifest(model));
    return *manifest;
  }

  absl::StatusOr<std::shared_ptr<const Manifest>> KnownManifest(std::string_view model) override {
    const auto parse = [&](std::string_view text) { return ParsedFor(model).manifest.Parse(text); };
    auto manifest = Read(FolderOf(model) / kManifest, parse);
    if (!absl::IsDataLoss(manifest.status())) return manifest;
    if (auto spare = Read(FolderOf(model) / kSpareManifest, parse); spare.ok()) return spare;
    if (!Lacks(model, kManifest)) return manifest;
    // Starting afresh would reuse the versions' numbers.
    if (!HadACommit(model)) return std::make_shared<const Manifest>();
    return DataLoss(Quote((FolderOf(model) / kManifest).native()),
                    " is missing; restore it, or remove its folder");
  }

  absl::StatusOr<VersionRecord> ReadRecord(std::string_view model, int64_t number) override {
    const auto parse = [&](std::string_view text) { return ParsedFor(model).records.Parse(text); };
    ABSL_ASSIGN_OR_RETURN(const auto record,
                          Read(FolderOf(model) / "versions" / RecordName(number), parse));
    return *record;
  }

  absl::StatusOr<std::unique_ptr<ByteSource>> OpenBlob(std::string_view model,
                                                       const std::string& blob) override {
    if (!IsSha256(blob)) return InvalidArgument(Quote(blob), " is not a SHA-256");
    auto source = files_->OpenForReading(FolderOf(model) / "blobs" / blob);
    if (!source.ok()) return StoredFileError(source.status());
    return source;
  }

  absl::StatusOr<std::unique_ptr<StagedBlob>> Stage(std::string name) override {
    Path path = root_ / "staging" / absl::StrCat(kStagedPrefix, ++staged_count_);
    auto writer = files_->OpenForWriting(path, kTruncate);
    if (!writer.ok()) return StoreError(writer.status());
    return std::make_unique<LocalBlob>(*files_, std::move(path), *std::move(writer),
                                       std::move(name));
  }

  absl::Status Apply(std::string_view model, const Commit& commit) override {
    ABSL_ASSIGN_OR_RETURN(const auto stored, KnownManifest(model));
    if (commit.manifest.generation != stored->generation + 1) {
      return absl::AbortedError("the stored manifest has changed since it was read");
    }
    const Path folder = FolderOf(model);
    const bool adds_files = commit.new_version != nullptr || !commit.blobs.empty();
    absl::Status status = adds_files ? reserve_.Fill() : absl::OkStatus();
    if (status.ok()) status = WriteAllButTheManifest(folder, commit);
    const std::string text = ToJson(commit.manifest);
    if (status.ok()) status = WriteSynced(folder / kNextManifest, text);
    while (absl::IsResourceExhausted(status) && !adds_files && reserve_.Spend())
      status = WriteSynced(folder / kNextManifest, text);
    if (status.ok()) status = RemoveIfThere(folder / kSpareManifest);
    if (!status.ok()) {
      Sweep(model).IgnoreError();
      return StoreError(status);
    }
    status = files_->Rename(folder / kNextManifest, folder / kManifest);
    if (status.ok()) status = files_->SyncFolder(folder);
    if (!status.ok()) {
      return absl::UnknownError(
          absl::StrCat("the change may or may not be on disk: ", status.message()));
    }
    ParsedFor(model).manifest.Note(text, commit.manifest);
    WriteSpare(folder, text);
    if (const absl::Status logged = AppendToEventLog(*files_, folder, commit.events);
        !logged.ok()) {
      ABSL_LOG(WARNING) << "an event is missing from the log: " << logged.message();
    }
    return absl::OkStatus();
  }

  absl::Status Settle(std::string_view model) override {
    return StoreError(files_->SyncFolder(FolderOf(model)));
  }

  absl::Status Sweep(std::string_view model) override {
    ABSL_ASSIGN_OR_RETURN(const auto manifest, KnownManifest(model));
    ABSL_ASSIGN_OR_RETURN(const std::set<std::string> named, BlobsOfVersions(model, *manifest));
    std::set<std::string> kept = BlobsToKeep(named, *manifest);
    for (const int64_t number : manifest->versions) kept.insert(RecordName(number));
    // Sync first, or a power cut could bring back a manifest that names the files removed here.
    ABSL_RETURN_IF_ERROR(Settle(model));
    files_->Remove(FolderOf(model) / kNextManifest).IgnoreError();
    for (const Path& folder : {FolderOf(model) / "versions", FolderOf(model) / "blobs"}) {
      const absl::StatusOr<std::vector<std::string>> names = files_->List(folder);
      if (!names.ok()) return StoreError(names.status());
      for (const std::string& name : *names) {
        if (!kept.contains(name)) {
          ABSL_RETURN_IF_ERROR(StoreError(RemoveQuickly(folder / name)));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Event>> ReadEvents(std::string_view model, size_t count) override {
    absl::StatusOr<std::vector<Event>> events = ReadEventLog(*files_, FolderOf(model), count);
    if (!events.ok()) return StoreError(events.status());
    return events;
  }

 private:
  Path FolderOf(std::string_view model) const { return root_ / "store" / model; }

  // What has been parsed for a model, so that a change need not parse more as versions add up.
  struct Parsed {
    ParseCache<Manifest, ParseManifest, 1> manifest;
    ParseCache<VersionRecord, ParseVersionRecord, 5> records;  // as many as a push looks at
    std::map<int64_t, std::set<std::string>> blobs;            // by version; guarded by `mutex_`
  };

  Parsed& ParsedFor(std::string_view model) {
    const absl::MutexLock lock(mutex_);
    return parsed_[std::string(model)];
  }

  absl::StatusOr<std::set<std::string>> BlobsOfVersions(std::string_view model,
                                                        const Manifest& manifest) {
    std::map<int64_t, std::set<std::string>> known;
    {
      const absl::MutexLock lock(mutex_);
      known.swap(parsed_[std::string(model)].blobs);
    }
    std::map<int64_t, std::set<std::string>> by_version;
    std::set<std::string> all;
    for (const int64_t number : manifest.versions) {
      by_version.insert(known.extract(number));
      if (!by_version.contains(number)) {
        ABSL_ASSIGN_OR_RETURN(const VersionRecord record, ReadRecord(model, number));
        by_version[number] = record.blobs();
      }
      all.insert(by_version[number].begin(), by_version[number].end());
    }
    const absl::MutexLock lock(mutex_);
    parsed_[std::string(model)].blobs = std::move(by_version);
    return all;
  }

  template <typename Parse>
  std::invoke_result_t<Parse, std::string_view> Read(const Path& path, const Parse& parse) {
    const auto file = files_->OpenForReading(path);
    const absl::StatusOr<std::string> text = file.ok() ? ReadAll(**file) : file.status();
    if (!text.ok()) return StoredFileError(text.status());
    auto record = parse(*text);
    if (!record.ok())
      return Annotate(record.status(), absl::StrCat("cannot use ", Quote(path.native())));
    return record;
  }

  bool IsStrayFile(std::string_view model) const {
    std::error_code error;
    return std::filesystem::is_regular_file(FolderOf(model), error);
  }

  bool Lacks(std::string_view model, const char* name) {
    return absl::IsNotFound(files_->OpenForReading(FolderOf(model) / name).status());
  }

  // The event log and the spare manifest are written only after a commit.
  bool HadACommit(std::string_view model) {
    return !Lacks(model, kEventLog) || !Lacks(model, kSpareManifest);
  }

  // Restores the manifest or its spare from the other. If that fails, ReadManifest still tries
  // both.
  void RepairManifests(std::string_view model) {
    const Path folder = FolderOf(model);
    const absl::StatusOr<Manifest> manifest = Read(folder / kManifest, ParseManifest);
    const absl::StatusOr<Manifest> spare = Read(folder / kSpareManifest, ParseManifest);
    if (manifest.ok() && spare != manifest && Settle(model).ok())
      WriteSpare(folder, ToJson(*manifest));
    if (!absl::IsDataLoss(manifest.status()) || !spare.ok()) return;
    ABSL_LOG(WARNING) << manifest.status().message() << "; its spare copy takes its place";
    if (WriteSynced(folder / kNextManifest, ToJson(*spare)).ok())
      files_->Rename(folder / kNextManifest, folder / kManifest).IgnoreError();
  }

  void WriteSpare(const Path& folder, std::string_view text) {
    const auto file = files_->OpenForWriting(folder / kSpareManifest, kTruncate);
    if (const absl::Status written = file.ok() ? (*file)->Append(text) : file.status();
        !written.ok()) {
      ABSL_LOG(WARNING) << "the manifest has no spare copy: " << written.message();
    }
  }

  // The kernel frees a file when it is last closed, which takes half a second for each GB.
  absl::Status RemoveQuickly(const Path& path) {
    std::unique_ptr<ByteSource> file = files_->OpenForReading(path).value_or(nullptr);
    ABSL_RETURN_IF_ERROR(files_->Remove(path));
    if (file != nullptr && file->size() >= kSlowToRemove) closer_.Post([file = std::move(file)] {});
    return absl::OkStatus();
  }

  absl::Status RemoveIfThere(const Path& path) {
    const absl::Status removed = files_->Remove(path);
    return absl::IsNotFound(removed) ? absl::OkStatus() : removed;
  }

  absl::Status WriteSynced(const Path& path, std::string_view bytes) {
    ABSL_ASSIGN_OR_RETURN(const auto file, files_->OpenForWriting(path, kTruncate));
    ABSL_RETURN_IF_ERROR(file->Append(bytes));
    return file->Sync();
  }

  absl::Status WriteAllButTheManifest(const Path& folder, const Commit& commit) {
    if (commit.manifest.generation == 1 || !IsFolder(folder / "blobs") ||
        !IsFolder(folder / "versions")) {
      ABSL_RETURN_IF_ERROR(files_->CreateFolders(folder / "blobs"));
      ABSL_RETURN_IF_ERROR(files_->CreateFolders(folder / "versions"));
      ABSL_RETURN_IF_ERROR(files_->SyncFolder(folder));
      ABSL_RETURN_IF_ERROR(files_->SyncFolder(folder.parent_path()));
    }
    for (StagedBlob* blob : commit.blobs) {
      ABSL_RETURN_IF_ERROR(dynamic_cast<LocalBlob&>(*blob).PlaceIn(folder / "blobs"));
    }
    if (!commit.blobs.empty()) {
      ABSL_RETURN_IF_ERROR(files_->SyncFolder(folder / "blobs"));
    }
    if (commit.new_version == nullptr) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(WriteSynced(folder / "versions" / RecordName(commit.new_version->number),
                                     ToJson(*commit.new_version)));
    return files_->SyncFolder(folder / "versions");
  }

  const Path root_;
  const std::shared_ptr<FileSystem> files_;
  const std::unique_ptr<FileLock> lock_;
  DiskReserve reserve_;
  std::atomic<uint64_t> staged_count_ = 0;
  absl::Mutex mutex_;
  std::map<std::string, Parsed, std::less<>> parsed_ ABSL_GUARDED_BY(mutex_);
  BackgroundPool closer_{"torchd-closer", 1};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenLocalStore(const Path& folder,
                                                      std::shared_ptr<FileSystem> files) {
  for (const char* name : {"store", "staging"}) {
    ABSL_RETURN_IF_ERROR(files->CreateFolders(folder / name));
    // Format 1 created these folders under the umask. Only their owner can restrict them.
    std::error_code ignored;
    std::filesystem::permissions(
        folder / name, std::filesystem::perms::group_all | std::filesystem::perms::others_all,
        std::filesystem::perm_options::remove, ignored);
  }

  ABSL_RETURN_IF_ERROR(files->SyncFolder(folder));
  files->SyncFolder(folder / "..").IgnoreError();  // it need not be readable
  absl::StatusOr<std::unique_ptr<FileLock>> lock = files->Lock(folder / "lock");
  if (absl::IsUnavailable(lock.status())) {
    return FailedPrecondition("another torchd is using the state folder ", Quote(folder.native()),
                              "; stop it, or choose another folder");
  }
  ABSL_RETURN_IF_ERROR(lock.status());
  auto store = std::make_unique<LocalStore>(folder, std::move(files), *std::move(lock));
  ABSL_RETURN_IF_ERROR(store->Recover());
  return store;
}

}  // namespace torchd
