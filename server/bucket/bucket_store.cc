#include "server/bucket/bucket_store.h"

#include <ranges>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

#include "core/base/random_token.h"
#include "core/base/text.h"
#include "core/store/scratch_blob.h"

namespace torchd {
namespace {

// Checks that the server honours conditional writes. UNKNOWN if a response was lost.
absl::Status TryConditionalWrites(const Bucket& bucket) {
  const std::string key = "probes/" + RandomToken();
  const absl::Cleanup remove = [&] { bucket.WithoutRetries().Remove(key).IgnoreError(); };
  const auto refuse = [&](std::string_view what) {
    return FailedPrecondition(
        Quote(bucket.UrlOf("")), " does not honour conditional writes: it ", what,
        ". Members would lose each other's changes; use a server that has If-Match and ",
        "If-None-Match for PutObject");
  };
  const auto write = [&](std::string_view bytes,
                         const std::string& etag) -> absl::StatusOr<std::string> {
    absl::StatusOr<std::string> written = bucket.PutIf(key, bytes, etag);
    if (absl::IsAborted(written.status())) return refuse("refused one whose condition held");
    return written;
  };
  const auto expect_refusal = [&](const std::string& etag, std::string_view header) {
    const absl::Status written = bucket.PutIf(key, "wrong", etag).status();
    if (written.ok()) return refuse(absl::StrCat("ignored ", header));
    return absl::IsAborted(written) ? absl::OkStatus() : written;
  };
  ABSL_ASSIGN_OR_RETURN(const std::string first, write("first", ""));
  ABSL_RETURN_IF_ERROR(expect_refusal("", "If-None-Match"));
  ABSL_RETURN_IF_ERROR(write("second", first).status());
  return expect_refusal(first, "If-Match");
}

}  // namespace

absl::StatusOr<std::unique_ptr<BucketStore>> BucketStore::Open(const Bucket& bucket) {
  // Read first: some servers create a bucket on the first write, which would hide a typo in its
  // name.
  ABSL_RETURN_IF_ERROR(bucket.List("probes/").status());
  const absl::Time start = absl::Now();
  absl::Status probed = TryConditionalWrites(bucket);
  for (int failures = 1; absl::IsUnknown(probed) && BackOff(failures, start); ++failures)
    probed = TryConditionalWrites(bucket);
  ABSL_RETURN_IF_ERROR(probed);
  return std::unique_ptr<BucketStore>(new BucketStore(bucket));
}

absl::Status BucketStore::outage() const {
  const absl::MutexLock lock(mutex_);
  return outage_;
}

std::shared_ptr<StoredModel> BucketStore::Find(std::string_view model) {
  const absl::MutexLock lock(mutex_);
  if (const auto found = models_.find(model); found != models_.end()) return found->second;
  // Clients can ask for any name, so evict unused entries for models that do not exist.
  std::erase_if(models_, [](const auto& entry) {
    return entry.second.use_count() == 1 && entry.second->last()->etag.empty();
  });
  return models_[std::string(model)] = std::make_shared<StoredModel>(bucket_, model);
}

absl::StatusOr<std::map<std::string, std::string>> BucketStore::ListManifests() {
  const auto objects = (is_reachable() ? bucket_ : bucket_.WithoutRetries()).List(kEnvelopeFolder);
  {
    const absl::MutexLock lock(mutex_);
    if (outage_.ok() && !objects.ok())
      ABSL_LOG(WARNING) << objects.status().message() << "; changes are refused until it is back";
    if (!outage_.ok() && objects.ok()) ABSL_LOG(INFO) << "the bucket is back";
    outage_ = objects.status();
  }
  ABSL_RETURN_IF_ERROR(objects.status());
  std::map<std::string, std::string> etags;
  for (const Object& object : *objects) {
    std::string_view name = absl::StripPrefix(object.key, kEnvelopeFolder);
    if (absl::ConsumeSuffix(&name, kEnvelopeSuffix) && CheckModelName(name).ok())
      etags.emplace(name, object.etag);
  }
  return etags;
}

absl::Status BucketStore::CheckChangeable() {
  if (is_reachable()) return absl::OkStatus();
  return Annotate(ListManifests().status(), "nothing can be changed while the bucket is down");
}

absl::StatusOr<std::vector<std::string>> BucketStore::ListModels() {
  ABSL_ASSIGN_OR_RETURN(const auto etags, ListManifests());
  return NamesOf(std::views::keys(etags));
}

absl::StatusOr<Manifest> BucketStore::ReadManifest(std::string_view model) {
  ABSL_RETURN_IF_ERROR(outage());
  ABSL_ASSIGN_OR_RETURN(const auto now, Find(model)->Refresh());
  return now->manifest;
}

absl::StatusOr<VersionRecord> BucketStore::ReadRecord(std::string_view model, int64_t number) {
  return Find(model)->ReadRecord(number, outage());
}

std::string BucketStore::RecordTag(std::string_view model, int64_t number) {
  const auto known = Find(model)->last();
  return known->versions.contains(number) ? known->versions.at(number).record : "";
}

absl::StatusOr<std::shared_ptr<const Manifest>> BucketStore::KnownManifest(std::string_view model) {
  const auto known = Find(model)->last();
  return std::shared_ptr<const Manifest>(known, &known->manifest);
}

absl::StatusOr<std::unique_ptr<ByteSource>> BucketStore::OpenBlob(std::string_view model,
                                                                  const std::string& blob) {
  ABSL_ASSIGN_OR_RETURN(SharedBytes bytes, Find(model)->Open(blob, outage()));
  return Reopen(std::move(bytes));
}

absl::StatusOr<uint64_t> BucketStore::SizeOfBlob(std::string_view model, const std::string& blob) {
  const auto known = Find(model)->last();
  if (!known->files.contains(blob)) return NotFound("its files have been removed");
  return known->files.at(blob).size;
}

absl::StatusOr<std::unique_ptr<StagedBlob>> BucketStore::Stage(std::string name) {
  return StageInScratch(std::move(name));
}

absl::Status BucketStore::Apply(std::string_view model, const Commit& commit) {
  return Find(model)->Apply(commit);
}

absl::Status BucketStore::Sweep(std::string_view model) { return Find(model)->Sweep(); }

absl::StatusOr<std::vector<Event>> BucketStore::ReadEvents(std::string_view model, size_t count) {
  std::vector<Event> events = Find(model)->last()->events;
  KeepLast(count, events);
  return events;
}

}  // namespace torchd
