// Plans the version that an edit of a model's folder calls for.

#pragma once

#include "core/base/status.h"
#include "core/serving/change.h"
#include "server/folder/contents.h"

namespace torchd {

// The new version takes the parts that have changed since the manifest last saw the folder, and the
// rest from the version before it. With no changed part, there is no new version.
//
// `config` came with a person's call, and takes the place of the folder's. It and `contents` may
// each be null.
absl::Status PlanFromFolder(const FolderContents* contents, const ModelConfig* config,
                            FolderRole role, Plan& plan);

}  // namespace torchd
