// Follows the `source` of each model whose policy names a source in a bucket.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

#include "core/serving/registry.h"
#include "core/tensor/background_pool.h"
#include "server/source/bucket_offers.h"

namespace torchd {

// Works in the background from its construction. The destructor waits for loads that have begun.
class BucketFollower {
 public:
  struct Options {
    std::shared_ptr<S3> s3;
    std::optional<Bucket> claims;  // the store's bucket, if other members may watch too
    absl::Duration poll_interval;  // zero turns watching off
  };

  BucketFollower(Registry& registry, Options options);
  BucketFollower(const BucketFollower&) = delete;
  BucketFollower& operator=(const BucketFollower&) = delete;
  ~BucketFollower();

 private:
  // While `is_busy` is set, only the running Look task may touch the other fields.
  struct Watched {
    explicit Watched(std::shared_ptr<S3> s3) : offers(std::move(s3)) {}

    std::atomic<bool> is_busy = false;
    Offers offers;
    absl::Time next_look = absl::InfinitePast();
    absl::Duration back_off;
    std::string listing_problem;
    std::string own_claim;  // this and `others_claim` are ETags
    std::string others_claim;
    absl::Time others_claim_seen;
  };

  void Watch();
  void Look(Model& model, Watched& watched);
  absl::Status TakeNewest(Model& model, const std::vector<Offer>& offers, Watched& watched);
  absl::StatusOr<bool> Claim(const Model& model, const Offer& offer, Watched& watched) const;

  Registry& registry_;
  const Options options_;
  std::map<std::string, Watched> watched_;  // by model; only `thread_` adds to it
  absl::Notification stopping_;
  BackgroundPool takers_{"torchd-source", 4};
  std::jthread thread_;  // last, so that it is joined before the other members are destroyed
};

}  // namespace torchd
