// How a model comes back from the store, even one that is damaged.
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"
#include "core/version/run.h"

namespace torchd {

absl::Status Model::Restore() {
  turn_.Take();
  const absl::Status restored = RestoreOnce();
  EndTurn();
  if (status()->state == ModelState::kServing) return absl::OkStatus();
  return ForModel(absl::IsDataLoss(restored) ? FallBack(restored) : restored);
}

absl::Status Model::RestoreOnce() {
  if (restored_) return *restored_;
  ModelStatus next{.state = status()->state};
  absl::Status prepared;
  const auto prepare = [&](const std::function<bool()>& is_overtaken) {
    CheckPatience patience(is_overtaken);
    prepared = [&]() -> absl::Status {
      ABSL_ASSIGN_OR_RETURN(next.manifest, ReadManifest());
      return PrepareManifest({}, next);
    }();
  };
  if (!turn_.YieldDuring(prepare)) return RestoreOnce();
  restored_ = prepared;
  if (next.state == ModelState::kServing) {
    ABSL_LOG(INFO) << "model " << Quote(name()) << ": serving version " << next.manifest.current()
                   << " (store)";
    prune_at_ = 0;
  }
  if (!restored_->ok() && is_shared())
    next.lag = Lag{next.manifest.generation, std::string(restored_->message())};
  Publish(std::move(next));
  if (!restored_->ok()) SetProblem(*restored_);
  return *restored_;
}

absl::Status Model::FallBack(const absl::Status& damage) {
  const Manifest manifest = status()->manifest;
  std::set<int64_t> damaged = {manifest.current()};
  for (size_t i = manifest.activations.size(); i-- > 0;) {
    const int64_t candidate = manifest.activations[i];
    if (damaged.contains(candidate)) continue;
    const auto go_back = [&](Plan& plan) {
      ForgetActivations(plan.manifest, damaged, candidate);
      plan.is_rollback = true;
      plan.reason = damage.message();
      return absl::OkStatus();
    };
    const absl::Status tried =
        Change({"recover"}, {.if_current = manifest.current()}, go_back).status();
    if (status()->state == ModelState::kServing) return absl::OkStatus();
    if (!absl::IsDataLoss(tried)) return {tried.code(), damage.message()};
    damaged.insert(candidate);
  }
  return damage;
}

// Versions share their module, so one damaged file can take them all. The folder may have the very
// same bytes; any of its files that no version names is swept away again.
void Model::MendFrom(const FolderContents& source) {
  if (status()->state != ModelState::kFailed) return;
  {
    turn_.Take();
    const absl::Cleanup end_turn = [this] { EndTurn(); };
    if (status()->state != ModelState::kFailed || !restored_ || !absl::IsDataLoss(*restored_))
      return;
    Store& store = loader_.store();
    const absl::Status copied = [&]() -> absl::Status {
      Commit commit;
      ABSL_ASSIGN_OR_RETURN(commit.manifest, store.ReadManifest(name()));
      ++commit.manifest.generation;
      Manifest nothing_seen;
      Draft draft;
      ABSL_RETURN_IF_ERROR(ApplyChangedParts(source, nothing_seen, store, draft));
      for (const std::shared_ptr<StagedBlob>& blob : draft.blobs)
        commit.blobs.push_back(blob.get());
      return store.Apply(name(), commit);
    }();
    if (!copied.ok()) return;
    store.Sweep(name()).IgnoreError();  // the next start-up tries again
    restored_.reset();
  }
  if (Restore().ok())
    ABSL_LOG(WARNING) << "model " << Quote(name()) << ": mended the store from the model's folder";
}

}  // namespace torchd
