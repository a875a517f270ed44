#include "server/source/bucket_follower.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/random_token.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "server/bucket/stored_model.h"

namespace torchd {
namespace {

constexpr absl::Duration kLongestSourceDelay = absl::Seconds(60);
constexpr size_t kObjectsPerPage = 1000;

// How long another member has to take a checkpoint that it has claimed.
constexpr int kPollsOfPatience = 30;
constexpr double kSlowestBytesPerSecond = 10e6;

}  // namespace

BucketFollower::BucketFollower(Registry& registry, Options options)
    : registry_(registry), options_(std::move(options)) {
  if (options_.poll_interval > absl::ZeroDuration())
    thread_ = std::jthread(&BucketFollower::Watch, this);
}

BucketFollower::~BucketFollower() { stopping_.Notify(); }

void BucketFollower::Watch() {
  pthread_setname_np(pthread_self(), "torchd-sources");
  while (!stopping_.WaitForNotificationWithTimeout(options_.poll_interval)) {
    if (!registry_.store().is_reachable()) continue;
    for (const std::shared_ptr<Model>& model : registry_.Models()) {
      const std::shared_ptr<const ModelStatus> status = model->status();
      if (status->current() == nullptr || !status->manifest.policy.source.is_in_bucket() ||
          (status->lag && status->lag->generation > status->manifest.generation))
        continue;
      Watched& watched = watched_.try_emplace(model->name(), options_.s3).first->second;
      if (watched.is_busy || registry_.clock().TimeNow() < watched.next_look) continue;
      watched.is_busy = true;
      takers_.Post([this, model, &watched] {
        if (!stopping_.HasBeenNotified()) Look(*model, watched);
        watched.is_busy = false;
      });
    }
  }
}

void BucketFollower::Look(Model& model, Watched& watched) {
  std::shared_ptr<const ModelStatus> status = model.status();
  if (status->current() == nullptr || !status->manifest.policy.source.is_in_bucket()) return;
  const SourceConfig source = status->manifest.policy.source;
  const Followed last = status->manifest.followed;
  status.reset();  // it would keep its versions in memory
  const absl::StatusOr<std::vector<Offer>> offers = watched.offers.List(source, last);

  model.passed_over.Set(watched.offers.passed_over());
  const std::string problem =
      offers.ok() ? "" : absl::StrCat("source: ", offers.status().message());
  if (const std::string before = std::exchange(watched.listing_problem, problem);
      before != problem) {
    if (!offers.ok()) ABSL_LOG(WARNING) << "model " << Quote(model.name()) << ": " << problem;
    if (!offers.ok() || model.status()->problem == before) model.committer().ReportProblem(problem);
  }
  if (offers.ok() && !last.refusal.empty() &&
      (offers->empty() || NoveltyOf(offers->front().followed, *model.status()) == Novelty::kOld))
    ForgetRefusal(model, last).IgnoreError();  // a failure is logged
  const bool went_well = offers.ok() && TakeNewest(model, *offers, watched).ok();
  watched.back_off = went_well ? absl::ZeroDuration()
                               : std::min(std::max(2 * watched.back_off, options_.poll_interval),
                                          kLongestSourceDelay);
  // Wait longer after a long listing, so that listing costs about one request for each poll.
  watched.next_look = registry_.clock().TimeNow() + watched.back_off +
                      (options_.poll_interval * (watched.offers.listed() / kObjectsPerPage));
}

absl::Status BucketFollower::TakeNewest(Model& model, const std::vector<Offer>& offers,
                                        Watched& watched) {
  for (const Offer& offer : offers) {
    const Novelty novelty = NoveltyOf(offer.followed, *model.status());
    if (novelty == Novelty::kOld) break;
    if (novelty == Novelty::kRefused) continue;
    const auto warn = [&](const absl::Status& failure) {
      ABSL_LOG(WARNING) << model.ForModel(failure).message();
      return failure;
    };
    const absl::StatusOr<bool> is_ours = Claim(model, offer, watched);
    if (!is_ours.ok()) return warn(is_ours.status());
    if (!*is_ours) break;
    const absl::StatusOr<std::string> description = offer.Describe();
    if (!description.ok() && !IsRefusal(description.status())) return warn(description.status());
    const auto files = offer.Fetch(registry_.store(), offer.all_files());
    if (!files.ok()) return warn(files.status());
    const auto assets = offer.Fetch(registry_.store(), offer.assets);
    if (!assets.ok()) return warn(assets.status());
    ABSL_RETURN_IF_ERROR(TakeCheckpoint(model, offer.followed, *files, *assets, description,
                                        &offer == offers.data()));
  }
  return absl::OkStatus();
}

// Keeps the members from all downloading and checking the same checkpoint. This only saves work:
// the commit is what ensures that the checkpoint becomes a single version.
absl::StatusOr<bool> BucketFollower::Claim(const Model& model, const Offer& offer,
                                           Watched& watched) const {
  if (!options_.claims) return true;
  const std::string key = "claims/" + model.name();
  const absl::StatusOr<Bucket::Content> read = options_.claims->Get(key);
  if (!absl::IsNotFound(read.status())) {
    ABSL_RETURN_IF_ERROR(read.status());
  }
  const Bucket::Content claim = read.value_or(Bucket::Content());
  if (claim.bytes.starts_with(offer.followed.stamp)) {
    if (claim.etag == watched.own_claim) return true;
    if (std::exchange(watched.others_claim, claim.etag) != claim.etag)
      watched.others_claim_seen = registry_.clock().TimeNow();
    absl::Duration patience = kPollsOfPatience * options_.poll_interval;
    for (const Object& file : offer.all_files())
      patience += absl::Seconds(static_cast<double>(file.size) / kSlowestBytesPerSecond);
    if (registry_.clock().TimeNow() - watched.others_claim_seen < patience) return false;
  }
  const absl::StatusOr<std::string> etag = options_.claims->PutIf(
      key, absl::StrCat(offer.followed.stamp, " ", RandomToken()), claim.etag);
  if (absl::IsAborted(etag.status())) return false;
  ABSL_ASSIGN_OR_RETURN(watched.own_claim, etag);
  return true;
}

}  // namespace torchd
