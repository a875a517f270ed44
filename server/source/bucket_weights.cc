#include "server/source/bucket_weights.h"

#include <vector>

#include "absl/status/status_macros.h"

#include "core/base/text.h"
#include "server/source/offers.h"

namespace torchd {

bool NeedsBucketWeights(const Model& model, const absl::StatusOr<FolderContents>& source,
                        bool asked) {
  if (!source.ok() || !source->follows.is_in_bucket()) return false;
  const std::shared_ptr<const ModelStatus> status = model.status();
  const Manifest& manifest = status->manifest;
  return !model.IgnoresFolder(manifest, source, asked) &&
         (manifest.deleted || manifest.seen.module != source->module.sha256);
}

absl::StatusOr<bool> FetchBucketWeights(const std::shared_ptr<S3>& s3, const Followed& last,
                                        size_t skipped, Store& store, FolderContents& source) {
  Offers offers(s3);
  const absl::StatusOr<std::vector<Offer>> listed = offers.List(source.follows, last);
  ABSL_RETURN_IF_ERROR(Annotate(listed.status(), "source"));
  if (listed->empty() && offers.is_any_unsettled())
    return absl::UnavailableError(
        "source: its shards may be of two checkpoints; a marker that is written after them settles "
        "that");
  if (skipped >= listed->size()) return false;
  const Offer& offer = (*listed)[skipped];
  ABSL_ASSIGN_OR_RETURN(source.checkpoint, offers.Fetch(offer, store));
  ABSL_ASSIGN_OR_RETURN(source.checkpoint_description, offers.Describe(offer));
  source.followed_path = offer.followed.path;
  source.from_bucket = offer.followed;
  return true;
}

}  // namespace torchd
