// Which of a model folder's assets a new version takes. They must never be put on weights that were
// saved with other assets, as the answers would then be wrong with no error.
#pragma once

#include <map>
#include <string>

#include "core/base/status.h"
#include "core/serving/change.h"
#include "server/folder/contents.h"

namespace torchd {

// For FolderDigests::assets: each of the folder's own groups, and the source's assets as one more.
std::map<std::string, std::string> AssetDigestsOf(const FolderContents& contents);

// Whether the source's checkpoint is the one in `base`, and has since got other assets. It must
// then be taken again, as they may also change a built-in module's pooling.
bool HasLateAssets(const FolderContents& contents, const Manifest& manifest,
                   const VersionRecord& base);

// Call this once `draft` has its module and weights. `takes_weights` says that they are new, and
// from `contents`. Notes in the manifest what has been seen.
absl::Status ApplyChangedAssets(const FolderContents& contents, bool takes_weights, Plan& plan,
                                Draft& draft);

}  // namespace torchd
