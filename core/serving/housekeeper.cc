#include "core/serving/housekeeper.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/time/clock.h"

namespace torchd {
namespace {

// A file is hashed only after the model has not changed for this long, as the next push may make
// the work useless.
constexpr absl::Duration kQuietTime = absl::Seconds(1);

}  // namespace

bool Housekeeper::IsDue() {
  int64_t not_before = not_before_;
  return router_.status()->manifest.generation != hashed_ &&
         absl::GetCurrentTimeNanos() >= not_before &&
         not_before_.compare_exchange_strong(not_before, INT64_MAX);
}

void Housekeeper::Tidy() {
  std::shared_ptr<const ModelStatus> status = router_.status();
  const int64_t generation = status->manifest.generation;
  if (compacted_.exchange(generation) != generation) {
    status.reset();  // it keeps versions in memory
    if (const absl::Status compacted = Compact(); !compacted.ok())
      ABSL_LOG(WARNING) << compacted.message() << "; unused bytes stay until the next change";
  } else {
    const VersionRecord record = status->current() ? status->current()->record : VersionRecord();
    const Manifest manifest = std::exchange(status, nullptr)->manifest;
    files_.WithSha256(record, manifest, /*may_read=*/true);
    hashed_ = generation;
  }
  not_before_ = hashed_ == generation ? 0 : absl::ToUnixNanos(absl::Now() + kQuietTime);
}

absl::StatusOr<Housekeeper::Use> Housekeeper::Measure(const Manifest& manifest) {
  const absl::MutexLock lock(mutex_);
  std::erase_if(by_version_, [&](const auto& known) {
    return !std::ranges::binary_search(manifest.versions, known.first);
  });
  Use all;
  uint64_t each_apart = 0;
  for (const int64_t number : manifest.versions) {
    std::string tag = files_.store().RecordTag(files_.model(), number);
    if (!by_version_.contains(number) || by_version_[number].tag != tag) {
      ABSL_ASSIGN_OR_RETURN(const VersionRecord record, files_.ReadRecord(number));
      Use& use = by_version_[number] = {.tag = std::move(tag)};
      use.size = use.bytes.Add(record);
      for (const StoredFile* file : record.files()) {
        if (file->extents.empty()) use.whole.insert(file->sha256);
      }
    }
    const Use& use = by_version_[number];
    all.size += all.bytes.Add(use.bytes);
    all.whole.insert(use.whole.begin(), use.whole.end());
    each_apart += use.size;
  }
  stored_bytes_ = static_cast<int64_t>(all.size);
  shared_bytes_ = static_cast<int64_t>(each_apart - all.size);
  return all;
}

absl::Status Housekeeper::Compact() {
  const Manifest manifest = router_.status()->manifest;
  // A record that cannot be read may use any byte. It is reported when its version is needed.
  const absl::StatusOr<Use> use = Measure(manifest);
  if (!use.ok() || !committer_.IsInChargeOf(manifest.generation) ||
      router_.status()->state == ModelState::kFailed)
    return absl::OkStatus();
  const absl::StatusOr<Compaction> compaction =
      Compaction::Copy(files_.store(), files_.model(), manifest.moves, use->bytes, use->whole);
  if (!compaction.ok() && router_.status()->manifest.generation != manifest.generation)
    return absl::OkStatus();  // a change has removed a blob meanwhile
  ABSL_RETURN_IF_ERROR(ForModel(files_.model(), compaction.status()));
  if (compaction->Apply(manifest.moves, use->bytes) == manifest.moves) return absl::OkStatus();
  const auto compact = [&](Plan& plan) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const Use now, Measure(plan.manifest));
    plan.manifest.moves = compaction->Apply(plan.manifest.moves, now.bytes);
    if (compaction->blob() != nullptr) plan.blobs = {compaction->blob()};
    return absl::OkStatus();
  };
  return committer_.Commit({.action = "compact", .plan = compact, .is_swap = false}).status();
}

}  // namespace torchd
