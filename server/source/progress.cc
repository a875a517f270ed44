#include "server/source/progress.h"

#include <fnmatch.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "re2/re2.h"

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/rollout/routing.h"

namespace torchd {
namespace {

constexpr size_t kMaxRefusedCheckpoints = 8;

// Whether the pattern leads to the path, to a folder that holds it, or to something inside it.
bool Covers(const std::string& pattern, const std::string& path) {
  const std::filesystem::path wanted = std::filesystem::path(pattern).lexically_normal();
  const std::filesystem::path found = std::filesystem::path(path).lexically_normal();
  const auto [rest, other] = std::ranges::mismatch(wanted, found, [](const auto& a, const auto& b) {
    return a.empty() || b.empty() || fnmatch(a.c_str(), b.c_str(), 0) == 0;
  });
  return rest == wanted.end() || other == found.end();
}

// Whether taking `offered` would go back in the training run that `last` came from. `written` is
// when `offered` was written, and `folder` is where relative paths start.
bool GoesBackwards(const Followed& offered, absl::Time written, const Followed& last,
                   const std::string& folder = "") {
  if (last.path.empty()) return false;
  const auto normal = [&](const std::string& path) {
    return (std::filesystem::path(folder) / path).lexically_normal().native();
  };
  const bool is_older = written <= TimeIn(last.time);
  if (!IsEarlier(normal(offered.path), normal(last.path))) return false;
  // After a run's final weights, the next run's checkpoints may appear in the same folder.
  if (offered.pattern == last.pattern) return is_older || NaturalLess(offered.path, last.path);
  return is_older && Covers(normal(offered.pattern), normal(last.path));
}

// Copying a finished run gives its checkpoints new times, so that one of them can look like the
// start of the next run. Its digest shows that it is an earlier version.
bool IsCopyOfEarlierVersion(const FolderContents& contents, const VersionFiles& files,
                            const Manifest& manifest) {
  if (contents.followed_path.empty() ||
      Printable(contents.follows.path) != manifest.followed.pattern ||
      !IsEarlier(Printable(contents.followed_path), manifest.followed.path))
    return false;
  return std::ranges::any_of(manifest.versions, [&](int64_t number) {
    const absl::StatusOr<VersionRecord> record = files.ReadRecord(number);
    return record.ok() && record->digest() == DigestOf(contents.checkpoint);
  });
}

// Includes the module and the config, since others may well accept the same checkpoint.
std::string RefusalKey(const Followed& offered, const Version& current) {
  return Sha256Of(absl::StrCat(offered.path, offered.stamp, current.record.module.sha256,
                               current.record.config.sha256))
      .substr(0, 16);
}

}  // namespace

bool IsNamedLikeStep(const std::filesystem::path& path) {
  static constexpr LazyRE2 kStep = {R"((?i)(^|[-_=]|checkpoint|ckpt|epoch|iter|step)\d+($|[-_.]))"};
  const std::string name = path.filename();
  return RE2::PartialMatch(name, *kStep) && !name.starts_with("tmp") && !name.ends_with(".tmp");
}

std::string NotAStep(const std::string& path) {
  return absl::StrCat(
      Quote(path),
      ": it is not named like a step, such as 'checkpoint-500'; push it, or name it as `source`");
}

std::string NewerButEarlier(const std::string& path, const Followed& last) {
  return absl::StrCat(Quote(path), ": it is newer than ", Quote(last.path),
                      ", but comes before it by name; for a new run, change `source`");
}

bool IsEarlier(const std::string& path, const std::string& other) {
  const auto is_inside = [](const std::string& inner, const std::string& outer) {
    return inner != outer && inner.starts_with(absl::StrCat(absl::StripSuffix(outer, "/"), "/"));
  };
  return is_inside(path, other) || (NaturalLess(path, other) && !is_inside(other, path));
}

bool NoteCheckpoint(const FolderContents& contents, const VersionFiles& files, Manifest& manifest) {
  // These times are compared with files' times, so they come from the real clock.
  const absl::Time now = absl::Now();
  const Followed last = manifest.followed;
  const Followed offered = contents.from_bucket.value_or(Followed{
      Printable(contents.follows.path), Printable(contents.followed_path), TimeAsText(now)});
  const absl::Time written =
      contents.checkpoint.empty() || IsCopyOfEarlierVersion(contents, files, manifest)
          ? absl::InfinitePast()
          : (IsAdapterFile(contents.checkpoint.back().name) ? contents.checkpoint.back()
                                                            : contents.checkpoint[0])
                .modified.value_or(now);
  // While a new source has no checkpoint yet, the folder's own is taken if it is written anew.
  const bool is_stale = offered.path.empty()
                            ? offered.pattern == last.pattern || written < TimeIn(last.time)
                            : GoesBackwards(offered, written, last, contents.folder);
  if (!offered.pattern.empty() && !last.path.empty() && is_stale) return false;
  if (offered.pattern != last.pattern || offered.path != last.path || offered.stamp != last.stamp)
    manifest.followed = offered;
  if (contents.checkpoint.empty()) return false;
  const std::string digest = DigestOf(contents.checkpoint);
  if (std::exchange(manifest.seen.checkpoint, digest) == digest) return false;
  // The folder's own checkpoint is not new just because the source has stopped hiding it.
  return !offered.path.empty() || last.path.empty() || written >= TimeIn(last.time);
}

Novelty NoveltyOf(const Followed& offered, const ModelStatus& status) {
  const Followed& last = status.manifest.followed;
  const Version* current = status.current();
  if (current == nullptr || Printable(status.manifest.policy.source.path) != offered.pattern)
    return Novelty::kOld;
  if (GoesBackwards(offered, TimeIn(offered.time), last) ||
      (offered.pattern == last.pattern && offered.path == last.path && offered.stamp == last.stamp))
    return Novelty::kOld;
  return std::ranges::count(last.refused, RefusalKey(offered, *current)) > 0 ? Novelty::kRefused
                                                                             : Novelty::kNew;
}

absl::Status TakeCheckpoint(Model& model, const Followed& offered,
                            std::span<const ModelFile> checkpoint,
                            std::span<const ModelFile> assets,
                            const absl::StatusOr<std::string>& description, bool is_newest) {
  std::string refusal_key;
  const auto take = [&](Plan& plan) -> absl::Status {
    Manifest& manifest = plan.manifest;
    if (plan.serving->manifest.generation != manifest.generation)
      return Unavailable("this member is behind the others");
    if (NoveltyOf(offered, *plan.serving) != Novelty::kNew) return absl::OkStatus();
    refusal_key = RefusalKey(offered, *plan.serving->current());
    plan.sets_problem = true;
    Followed last = std::exchange(manifest.followed, offered);
    if (!is_newest) {
      manifest.followed.refused = std::move(last.refused);
      manifest.followed.refusal = std::move(last.refusal);
    }
    const std::string digest = DigestOf(checkpoint);
    const bool has_new_weights = std::exchange(manifest.seen.checkpoint, digest) != digest;
    ABSL_ASSIGN_OR_RETURN(plan.draft, plan.files.DraftFrom(BaseFor(manifest, /*automatic=*/true)));
    // A trainer may upload the tokenizer or the pooling well after the weights.
    const std::map<std::string, std::string> held = DigestsByGroup(plan.draft->record.assets);
    const bool has_late_assets = plan.draft->record.digest() == digest &&
                                 !std::ranges::includes(held, DigestsByGroup(assets));
    if (!has_new_weights && !has_late_assets) {
      plan.draft.reset();
      return absl::OkStatus();
    }
    ABSL_RETURN_IF_ERROR(description.status());
    ABSL_RETURN_IF_ERROR(plan.drafter().ApplyCheckpoint(checkpoint, *description));
    ABSL_RETURN_IF_ERROR(plan.drafter().ApplyAssets(assets));
    plan.draft->record.origin = "source";
    plan.draft->record.number = AddVersion(manifest, Arrival::kAutomatic);
    plan.reason = "took " + Quote(offered.path);
    return absl::OkStatus();
  };
  absl::Status taken = model.Commit({.action = "source", .plan = take}).status();
  if (!IsRefusal(taken) || refusal_key.empty()) return taken;

  const std::string why = absl::StrCat(offered.path, ": ", model.status()->problem);
  const auto remember = [&](Plan& plan) {
    plan.sets_problem = true;  // clears this member's problem, as the manifest now has the refusal
    if (is_newest) plan.manifest.followed.refusal = Printable(why);
    std::vector<std::string>& refused = plan.manifest.followed.refused;
    if (std::ranges::count(refused, refusal_key) == 0) refused.push_back(refusal_key);
    KeepLast(kMaxRefusedCheckpoints, refused);
    return absl::OkStatus();
  };
  return model.Commit({.action = "refuse", .plan = remember, .is_swap = false}).status();
}

absl::Status ForgetRefusal(Model& model, const Followed& seen) {
  const auto forget = [&](Plan& plan) {
    if (plan.manifest.followed == seen) plan.manifest.followed.refusal.clear();
    return absl::OkStatus();
  };
  return model.Commit({.action = "source", .plan = forget, .is_swap = false}).status();
}

}  // namespace torchd
