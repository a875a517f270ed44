// Saves a member from downloading a blob that another member's compaction made from bytes it has.

#pragma once

#include <map>
#include <string>

#include "core/format/byte_source.h"
#include "server/bucket/blob_cache.h"
#include "server/bucket/envelope.h"

namespace torchd {

// The blobs that are new in `now`, and whose bytes are all in `cache` under their places in
// `before`. The results are by digest, but have not been checked against it.
std::map<std::string, SharedBytes> CompactedBlobsAtHand(const Envelope& before, const Envelope& now,
                                                        BlobCache& cache);

}  // namespace torchd
