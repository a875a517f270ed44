#include "server/repository/bucket_weights.h"

#include <vector>

#include "core/base/status.h"
#include "core/base/text.h"
#include "server/source/offers.h"

namespace torchd {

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
  ABSL_ASSIGN_OR_RETURN(contents.checkpoint, offers.Fetch(offer, store));
  ABSL_ASSIGN_OR_RETURN(contents.checkpoint_description, offers.Describe(offer));
  contents.followed_path = offer.followed.path;
  contents.from_bucket = offer.followed;
  return true;
}

}  // namespace torchd
