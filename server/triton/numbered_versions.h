// Plans the changes that turn a Triton model's numbered folders into versions with those numbers.
// Each folder becomes its version in a change of its own, so that one broken folder costs no other.
// A last change then says which of them answer.

#pragma once

#include "core/base/status.h"
#include "core/serving/change.h"
#include "server/folder/contents.h"

namespace torchd {

// Whether the folder's version is stored, with the config that `contents` has now.
bool IsUpToDate(const FolderContents& contents, const NumberedModule& folder,
                const Manifest& manifest);

// Whether the model's versions so far all come from these folders, and the last change is still
// to come.
bool IsPartlySeeded(const FolderContents& contents, const Manifest& manifest);

// Makes the folder's version, or gives that version the changed config.
absl::Status PlanNumberedVersion(const FolderContents& contents, const NumberedModule& folder,
                                 FolderRole role, Plan& plan);

// The last change. With `takes_config`, the current version also gets the folder's config.
absl::Status PlanNumberedRouting(const FolderContents& contents, bool takes_config, Plan& plan);

}  // namespace torchd
