// Follows the `source` of each model whose current config names one in a bucket.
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
#include "server/source/offers.h"

namespace torchd {

// Works in the background from its construction. The destructor waits for loads that have begun.
class SourceWatcher {
 public:
  struct Options {
    std::shared_ptr<S3> s3;
    std::optional<Bucket> claims;  // the store's, if other replicas watch too
    absl::Duration poll_interval;  // zero turns watching off
  };

  SourceWatcher(Registry& registry, Options options);
  SourceWatcher(const SourceWatcher&) = delete;
  SourceWatcher& operator=(const SourceWatcher&) = delete;
  ~SourceWatcher();

 private:
  // While it is busy, only the task that looks at it may touch the rest.
  struct Watched {
    explicit Watched(std::shared_ptr<S3> s3) : offers(std::move(s3)) {}

    std::atomic<bool> is_busy = false;
    Offers offers;
    absl::Time next_look = absl::InfinitePast();
    absl::Duration back_off;
    std::string listing_problem;
    std::string own_claim;  // ETags
    std::string others_claim;
    absl::Time others_claim_seen;
  };

  void Watch();
  void Look(Model& model, Watched& watched);
  absl::Status TakeNewest(Model& model, const std::vector<Offer>& offers, Watched& watched);
  absl::StatusOr<bool> Claim(const Model& model, const Offer& offer, Watched& watched) const;

  Registry& registry_;
  const Options options_;
  std::map<std::string, Watched> watched_;  // by model; only the thread adds to it
  absl::Notification stopping_;
  BackgroundPool takers_{"torchd-source", 4};
  std::thread thread_;
};

}  // namespace torchd
