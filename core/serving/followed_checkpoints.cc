// The changes that take a checkpoint from a `source` which several replicas may be watching.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

constexpr size_t kMaxRefusedCheckpoints = 8;

// Another module or config may well accept the same checkpoint.
std::string RefusalKey(const Followed& offered, const Version& current) {
  return Sha256Of(absl::StrCat(offered.path, offered.stamp, current.record.module.sha256,
                               current.record.config.sha256))
      .substr(0, 16);
}

}  // namespace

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

absl::Status Model::TakeFollowed(const Followed& offered, std::span<const ModelFile> checkpoint,
                                 const absl::StatusOr<std::string>& description, bool is_newest) {
  std::string refusal_key;
  const auto take = [&](Plan& plan) -> absl::Status {
    Manifest& manifest = plan.manifest;
    const std::shared_ptr<const ModelStatus> now = status();
    if (now->manifest.generation != manifest.generation)
      return absl::UnavailableError("this replica is behind the others");
    if (NoveltyOf(offered, *now) != Novelty::kNew) return absl::OkStatus();
    refusal_key = RefusalKey(offered, *now->current());
    plan.reads_folder = true;
    Followed last = std::exchange(manifest.followed, offered);
    if (!is_newest) {
      manifest.followed.refused = std::move(last.refused);
      manifest.followed.refusal = std::move(last.refusal);
    }
    const std::string digest = DigestOf(checkpoint);
    if (std::exchange(manifest.seen.checkpoint, digest) == digest) return absl::OkStatus();
    if (is_transient()) EndHold(manifest);
    ABSL_ASSIGN_OR_RETURN(Draft draft, DraftFrom(BaseFor(manifest, /*automatic=*/true)));
    ABSL_RETURN_IF_ERROR(ApplyCheckpoint(checkpoint, loader_.store(), draft));
    ABSL_ASSIGN_OR_RETURN(draft.description, description);
    draft.record.origin = "source";
    draft.record.number = AddVersion(manifest, Arrival::kAutomatic);
    plan.reason = "took " + Quote(offered.path);
    plan.draft = std::move(draft);
    return absl::OkStatus();
  };
  absl::Status taken = Change({"source"}, {}, take).status();
  if (!IsRefusal(taken) || refusal_key.empty()) return taken;
  const std::string why = absl::StrCat(offered.path, ": ", status()->problem);
  const auto remember = [&](Plan& plan) {
    plan.reads_folder = true;  // from now on it is every replica's problem, not just this one's
    if (is_newest) plan.manifest.followed.refusal = Printable(why);
    std::vector<std::string>& refused = plan.manifest.followed.refused;
    if (std::ranges::count(refused, refusal_key) == 0) refused.push_back(refusal_key);
    KeepLast(kMaxRefusedCheckpoints, refused);
    return absl::OkStatus();
  };
  return Change({"refuse", /*is_swap=*/false}, {}, remember).status();
}

absl::Status Model::ForgetRefusal(const Followed& seen) {
  const auto forget = [&](Plan& plan) {
    if (plan.manifest.followed == seen) plan.manifest.followed.refusal.clear();
    return absl::OkStatus();
  };
  return Change({"source", /*is_swap=*/false}, {}, forget).status();
}

}  // namespace torchd
