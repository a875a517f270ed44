#include "server/repository/repository.h"

#include <pthread.h>

#include <optional>
#include <system_error>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/model_layout.h"
#include "server/source/bucket_offers.h"
#include "server/source/progress.h"

namespace torchd {
namespace {

// For failures that are not the files' fault, such as a full disk.
constexpr absl::Duration kRetryDelay = absl::Seconds(30);

constexpr int kMaxFallbacks = 3;
constexpr absl::Duration kWaitForFolders = absl::Seconds(10);

bool IsGone(const ModelFolder& folder) {
  std::error_code error;
  return !std::filesystem::exists(folder.location().path, error);
}

Followed LastFollowed(const Model& model) { return model.status()->manifest.followed; }

SourceConfig StandingSource(const Model& model) { return model.status()->manifest.policy.source; }

// Gives `contents` the source's newest checkpoint, after skipping the `skipped` newest. Returns
// false if there is none. `last` is the checkpoint that the model took before.
absl::StatusOr<bool> FetchBucketWeights(const std::shared_ptr<S3>& s3, const Followed& last,
                                        size_t skipped, Store& store, FolderContents& contents) {
  Offers offers(s3);
  const absl::StatusOr<std::vector<Offer>> listed = offers.List(contents.follows, last);
  ABSL_RETURN_IF_ERROR(Annotate(listed.status(), "source"));
  if (listed->empty() && offers.is_any_unsettled())
    return Unavailable(
        "source: its shards may be of two checkpoints; a marker that is written after them settles "
        "that");
  if (skipped >= listed->size()) return false;
  const Offer& offer = (*listed)[skipped];
  ABSL_ASSIGN_OR_RETURN(const std::vector<ModelFile> fetched,
                        offer.Fetch(store, offer.all_files()));
  ABSL_ASSIGN_OR_RETURN(contents.source_assets, offer.Fetch(store, offer.assets));
  // An adapter by itself goes on the folder's own weights.
  std::erase_if(contents.checkpoint, [&](const ModelFile& file) {
    return !offer.files.empty() || IsAdapterFile(file.name);
  });
  contents.checkpoint.insert(contents.checkpoint.end(), fetched.begin(), fetched.end());
  contents.adapter_came_alone = offer.files.empty();
  ABSL_ASSIGN_OR_RETURN(contents.checkpoint_description, offer.Describe());
  contents.followed_path = offer.followed.path;
  contents.from_bucket = offer.followed;
  return true;
}

// Whether a new module would otherwise serve the folder's own weights until the source's arrive.
bool NeedsBucketWeights(const Model& model, const FolderSync& sync,
                        const FolderSync::Contents& contents, bool asked) {
  if (!contents.ok() || !contents->follows.is_in_bucket()) return false;
  const std::shared_ptr<const ModelStatus> status = model.status();
  const Manifest& manifest = status->manifest;
  return !sync.Ignores(manifest, contents, asked) &&
         (manifest.deleted || manifest.seen.module != contents->module.sha256);
}

// changes::Create, for an upload whose checkpoint has been fetched from its source's bucket.
Change CreateFromBucket(const FolderContents& contents, const PushOptions& push) {
  Change change = changes::Create(contents, push);
  change.upload = contents.module.sha256;  // not the checkpoint: a retry may find a newer one
  change.plan = [&contents, create = change.plan](Plan& plan) -> absl::Status {
    ABSL_RETURN_IF_ERROR(create(plan));
    plan.notes.push_back("took " + Quote(contents.followed_path));
    if (plan.manifest.current() == plan.draft->record.number) {
      plan.manifest.followed = *contents.from_bucket;
      plan.manifest.seen.checkpoint = DigestOf(contents.checkpoint);
    }
    return absl::OkStatus();
  };
  return change;
}

// Whether the folder no longer holds a model, so that a restart would skip it.
bool IsEmptied(const ModelFolder& folder) {
  const absl::StatusOr<std::vector<ModelLocation>> found = FindModels(folder.location().path);
  return found.ok() && found->empty();
}

// The folder's notes, plus explanations of why an edit has had no effect.
std::vector<std::string> NotesOn(const Model& model, const FolderContents& contents,
                                 FolderRole role) {
  std::vector<std::string> notes = contents.notes;
  const std::shared_ptr<const ModelStatus> status = model.status();
  const FolderDigests& seen = status->manifest.seen;
  const Policy& policy = status->manifest.policy;
  const auto note_rule = [&](bool is_unstated, std::string_view key, std::string_view off) {
    if (!is_unstated || role == FolderRole::kSeed) return;
    notes.push_back(absl::StrCat("`", key,
                                 "` is still in force, though torchd.yaml does not set it; `", key,
                                 ": ", off, "` ends it"));
  };
  note_rule(!policy.gates.sha256.empty() && !contents.config.stated.gates, "gates", "[]");
  note_rule(policy.auto_rollback.enabled && !contents.config.stated.auto_rollback, "auto_rollback",
            "false");
  note_rule(!policy.source.path.empty() && !contents.config.stated.source, "source", "\"\"");
  if (role != FolderRole::kSeed || status->manifest.current() == 0) return notes;
  const bool has_own_weights = !contents.checkpoint.empty() && !contents.follows.is_in_bucket();
  if (contents.module.sha256 != seen.module || contents.config_digest != seen.config ||
      (has_own_weights && DigestOf(contents.checkpoint) != seen.checkpoint)) {
    notes.emplace_back(
        "its folder here is not in use, as the bucket has the model; `torchctl push` changes it");
  }
  return notes;
}

}  // namespace

Repository::Repository(Registry& registry, Options options)
    : registry_(registry), options_(std::move(options)) {}

absl::StatusOr<std::unique_ptr<Repository>> Repository::Create(Registry& registry,
                                                               Options options) {
  std::unique_ptr<Repository> repository(new Repository(registry, std::move(options)));
  ABSL_RETURN_IF_ERROR(repository->Discover());
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> stored, registry.store().ListModels());
  for (const std::string& name : stored) ABSL_RETURN_IF_ERROR(registry.FindOrAdd(name).status());
  repository->initial_ = registry.Models();
  repository->initial_loads_left_ = repository->initial_.size();
  if (repository->initial_.empty() && !repository->options_.paths.empty()) {
    ABSL_LOG(WARNING) << "found no models; " << kWhatAModelIs
                      << "; for TorchServe's archives, try --check";
  } else if (repository->initial_.empty() &&
             repository->options_.folder_role == FolderRole::kSeed) {
    ABSL_LOG(WARNING) << "found no models in the bucket; if it should have some, check the prefix";
  }
  return repository;
}

Repository::~Repository() { stopping_.Notify(); }

void Repository::Start() {
  for (const std::shared_ptr<Model>& model : initial_) {
    Entry* entry = Find(model->name());
    if (entry != nullptr) entry->busy = true;
    loaders_.Post([this, model, entry] {
      if (stopping_.HasBeenNotified()) return;
      if (const absl::Status restored = model->Restore(); !restored.ok())
        ABSL_LOG(WARNING) << restored.message();
      if (entry != nullptr) {
        const absl::MutexLock lock(entry->mutex);
        entry->folder.shards().Restore(model->status()->manifest.taken);
        Sync(*entry);
      } else {
        // A failure is logged.
        FolderSync(*model, options_.folder_role).ForgetFolder().IgnoreError();
      }
      --initial_loads_left_;
    });
  }
  if (options_.poll_interval > absl::ZeroDuration())
    watcher_ = std::jthread(&Repository::Watch, this);
}

bool Repository::Ready() {
  if (ready_) return true;
  size_t serving = 0;
  size_t unloaded = 0;
  const bool all_tried = initial_loads_left_ == 0;
  for (const std::shared_ptr<Model>& model : initial_) {
    const ModelState state = model->status()->state;
    serving += state == ModelState::kServing ? 1 : 0;
    unloaded += state == ModelState::kUnloaded || state == ModelState::kAbsent ? 1 : 0;
  }
  // Once the stored versions serve, wait up to kWaitForFolders for the folder changes that were
  // made while the daemon was down.
  const bool all_answer = serving + unloaded == initial_.size();
  const int64_t now = absl::ToUnixNanos(registry_.clock().TimeNow());
  if (int64_t never = INT64_MAX; all_answer) answering_since_.compare_exchange_strong(never, now);
  if ((all_answer && (all_tried || absl::Nanoseconds(now - answering_since_) > kWaitForFolders)) ||
      (options_.ready_when_any_serves && serving > 0))
    ready_ = true;
  return ready_;
}

absl::StatusOr<ChangeResult> Repository::Load(const std::string& name, const ModelConfig* config,
                                              const ChangeOptions& options) {
  ABSL_RETURN_IF_ERROR(registry_.store().CheckChangeable());
  Discover().IgnoreError();  // the watcher reports it
  Entry* entry = Find(name);
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                        registry_.FindToChange(name, /*even_deleted=*/entry != nullptr));
  registry_.ForgiveCrashes(name);
  if (entry == nullptr)
    return FolderSync(*model, options_.folder_role).Load(nullptr, config, options);

  const absl::MutexLock lock(entry->mutex);
  absl::StatusOr<FolderContents> contents =
      entry->folder.Read(/*asked=*/true, StandingSource(*model));
  if (IsGone(entry->folder)) return entry->sync.Load(nullptr, config, options);
  if (NeedsBucketWeights(*model, entry->sync, contents, /*asked=*/true)) {
    if (auto fetched =
            FetchBucketWeights(options_.s3, LastFollowed(*model), 0, registry_.store(), *contents);
        !fetched.ok())
      contents = fetched.status();
  }
  std::optional<ModelConfig> merged;
  if (contents.ok() && config != nullptr) {
    // A config that comes with the call stands for torchd.yaml, not for config.pbtxt.
    merged.emplace(*config).declared = contents->config.declared;
    config = &*merged;
  }
  absl::StatusOr<ChangeResult> result = entry->sync.Load(&contents, config, options);
  if (contents.ok()) model->folder_notes.Set(NotesOn(*model, *contents, options_.folder_role));
  ShowPassedOver(*entry);
  // Have the watcher fall back on an earlier checkpoint.
  if (!result.ok() && contents.ok() && !contents->followed_path.empty())
    entry->retry_at = registry_.clock().TimeNow();
  const std::shared_ptr<const ModelStatus> status = model->status();
  if (result.ok() || config != nullptr || status->state != ModelState::kUnloaded ||
      status->manifest.current() == 0) {
    return result;
  }
  // A bad file in the folder does not keep a stored version out of service.
  ABSL_ASSIGN_OR_RETURN(ChangeResult stored, entry->sync.Load(nullptr, nullptr, options));
  stored.notes.push_back(
      absl::StrCat("the folder's files are not in use: ", result.status().message()));
  entry->sync.Sync(contents).IgnoreError();
  return stored;
}

absl::StatusOr<ChangeResult> Repository::Upload(const std::string& name,
                                                const FolderContents& contents,
                                                const PushOptions& push,
                                                const ChangeOptions& options) {
  const absl::StatusOr<std::shared_ptr<Model>> model = registry_.Find(name);
  const Followed last = model.ok() ? LastFollowed(**model) : Followed();
  absl::Status newest;
  for (size_t skipped = 0; contents.config.source.is_in_bucket(); ++skipped) {
    FolderContents filled = contents;
    ABSL_ASSIGN_OR_RETURN(const bool found, FetchBucketWeights(options_.s3, last, skipped,
                                                               registry_.store(), filled));
    if (!found) break;
    absl::StatusOr<ChangeResult> result =
        registry_.Create(name, CreateFromBucket(filled, push), options);
    if (!IsRefusal(result.status())) return result;
    newest.Update(Annotate(result.status(), filled.followed_path));
  }
  ABSL_RETURN_IF_ERROR(newest);
  return registry_.Create(name, changes::Create(contents, push), options);
}

absl::StatusOr<ChangeResult> Repository::Delete(const std::string& name,
                                                const ChangeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                        registry_.FindToChange(name, /*even_deleted=*/true));
  // A load that hangs may be holding the entry's lock, so this reads the folder apart from it.
  const FolderSync sync(*model, options_.folder_role);
  std::optional<ModelFolder> folder;
  if (const absl::MutexLock lock(mutex_); entries_.contains(name))
    folder.emplace(locations_.at(name));
  if (!folder || options_.folder_role == FolderRole::kSeed) return sync.Delete("", options);
  if (IsGone(*folder)) {
    absl::StatusOr<ChangeResult> result = sync.Delete("", options);
    Find(name)->was_gone = true;
    return result;
  }
  const absl::StatusOr<FolderContents> contents = folder->Read(/*asked=*/true);
  ABSL_ASSIGN_OR_RETURN(
      ChangeResult result,
      sync.Delete(contents.ok() ? std::optional(contents->module.sha256) : std::nullopt, options));
  result.notes.push_back(absl::StrCat(
      Quote(folder->location().path.native()),
      " was left alone; `torchctl load`, or a changed module there, brings the model back"));
  return result;
}

absl::Status Repository::Discover() {
  absl::Status first_problem;
  for (const std::filesystem::path& path : options_.paths) {
    const absl::StatusOr<std::vector<ModelLocation>> locations = FindModels(path);
    first_problem.Update(locations.status());
    const absl::MutexLock lock(mutex_);
    for (const ModelLocation& location : locations.value_or(std::vector<ModelLocation>())) {
      const auto [known, is_new] = locations_.emplace(location.name, location);
      if (known->second.path != location.path && TryToMove(location)) known->second = location;
      if (known->second.path != location.path) {
        first_problem.Update(InvalidArgument("two models are named ", Quote(location.name), ": ",
                                             Quote(known->second.path.native()), " and ",
                                             Quote(location.path.native())));
      }
      if (!is_new) continue;
      if (absl::StatusOr<std::shared_ptr<Model>> model = registry_.FindOrAdd(location.name);
          model.ok()) {
        entries_.try_emplace(location.name, *std::move(model), location, options_.folder_role);
      } else {
        ABSL_LOG(WARNING) << "passed over " << Quote(location.path.native()) << ": "
                          << model.status().message();
      }
    }
  }
  return first_problem;
}

// If the model's folder is gone, points the model at `location`, which has the same name.
bool Repository::TryToMove(const ModelLocation& location) {
  const auto found = entries_.find(location.name);
  if (found == entries_.end()) return false;
  Entry& entry = found->second;
  if (!entry.mutex.try_lock()) return false;
  const bool is_gone = IsGone(entry.folder);
  if (is_gone) entry.folder = ModelFolder(location);
  entry.mutex.unlock();
  return is_gone;
}

Repository::Entry* Repository::Find(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<Repository::Entry*> Repository::Entries() {
  const absl::MutexLock lock(mutex_);
  std::vector<Entry*> entries;
  entries.reserve(entries_.size());
  for (auto& [name, entry] : entries_) entries.push_back(&entry);
  return entries;
}

void Repository::ShowPassedOver(const Entry& entry) {
  const std::shared_ptr<const ModelStatus> status = entry.model->status();
  if (status->manifest.policy.source.is_in_bucket()) return;  // the BucketFollower shows those
  const bool is_ignored = entry.sync.Ignores(status->manifest, absl::UnknownError("not read"));
  entry.model->passed_over.Set(is_ignored ? std::vector<std::string>()
                                          : entry.folder.PassedOver(status->manifest.followed));
}

// OK also if the source has no checkpoint yet.
absl::Status Repository::SyncFromBucket(Entry& entry, const FolderContents& contents) const {
  const Model& model = *entry.model;
  absl::Status newest;
  for (size_t skipped = 0;; ++skipped) {
    absl::StatusOr<FolderContents> filled = contents;
    ABSL_ASSIGN_OR_RETURN(
        const bool found,
        FetchBucketWeights(options_.s3, LastFollowed(model), skipped, registry_.store(), *filled));
    if (!found) return newest;
    absl::Status synced = entry.sync.Sync(filled);
    if (synced.ok()) return synced;
    newest.Update(
        {synced.code(), absl::StrCat(filled->followed_path, ": ", model.status()->problem)});
    if (!IsRefusal(synced)) return newest;
  }
}

void Repository::Sync(Entry& entry) const {
  absl::StatusOr<FolderContents> contents =
      entry.folder.Read(/*asked=*/false, StandingSource(*entry.model));
  Model& model = *entry.model;
  const bool is_mirror = options_.folder_role == FolderRole::kMirror;
  const bool is_gone = IsGone(entry.folder) || (is_mirror && IsEmptied(entry.folder));
  if (is_gone) entry.sync.ForgetFolder().IgnoreError();
  const bool needs_bucket = NeedsBucketWeights(model, entry.sync, contents, /*asked=*/false);
  if (needs_bucket) {
    if (absl::Status taken = SyncFromBucket(entry, *contents); !taken.ok())
      contents = std::move(taken);
  }
  // Unless the store only mirrors the folders, a model keeps serving after its folder is removed.
  const bool has_version = model.status()->manifest.current() != 0;
  const absl::Status synced =
      is_gone && (has_version || is_mirror) ? absl::OkStatus() : entry.sync.Sync(contents);
  if (contents.ok()) model.folder_notes.Set(NotesOn(model, *contents, options_.folder_role));
  const bool was_read = contents.ok();
  // A refused checkpoint must not block an earlier good checkpoint, or a config edit.
  if (IsRefusal(synced) && contents.ok() && !contents->followed_path.empty()) {
    const std::string refused = contents->followed_path;
    const std::string problem = absl::StrCat(Printable(refused), ": ", model.status()->problem);
    bool is_superseded = false;  // by a checkpoint that has arrived meanwhile
    for (int tries = 0; tries < kMaxFallbacks && !contents->followed_path.empty(); ++tries) {
      contents = entry.folder.ReadEarlier();
      if (!contents.ok() || (contents->followed_path.empty() && !has_version)) break;
      if (IsRefusal(entry.sync.Sync(contents))) continue;
      is_superseded =
          !contents->followed_path.empty() && IsEarlier(refused, contents->followed_path);
      break;
    }
    if (!is_superseded) model.committer().ReportProblem(problem);
  }
  const bool may_pass = absl::IsInternal(synced) || absl::IsResourceExhausted(synced) ||
                        absl::IsUnknown(synced) || (needs_bucket && !synced.ok()) ||
                        (was_read && absl::IsUnavailable(synced));
  entry.retry_at = may_pass ? registry_.clock().TimeNow() + kRetryDelay : absl::InfiniteFuture();
  ShowPassedOver(entry);
  entry.busy = false;
}

void Repository::Watch() {
  pthread_setname_np(pthread_self(), "torchd-watcher");
  absl::Status reported;
  while (!stopping_.WaitForNotificationWithTimeout(options_.poll_interval)) {
    if (const absl::Status problem = Discover();
        std::exchange(reported, problem) != problem && !problem.ok()) {
      ABSL_LOG(WARNING) << problem.message();
    }
    for (Entry* entry : Entries()) {
      if (entry->busy || !entry->mutex.try_lock()) continue;
      if (entry->was_gone.exchange(false)) entry->folder.MarkUnread();
      const bool due = entry->folder.Poll() || registry_.clock().TimeNow() >= entry->retry_at;
      if (!due) ShowPassedOver(*entry);
      entry->mutex.unlock();
      if (!due) continue;
      entry->busy = true;
      loaders_.Post([this, entry] {
        const absl::MutexLock lock(entry->mutex);
        if (!stopping_.HasBeenNotified()) Sync(*entry);
      });
    }
  }
}

}  // namespace torchd
