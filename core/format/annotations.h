// Nesting, ties, kinds and complex dtypes, in the metadata key __torchd__. See
// docs/reference/checkpoints.md.
#pragma once

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

// Removes __torchd__ from the metadata, and applies it to the tensors.
absl::Status ApplyAnnotations(Contents& contents);

// The inverse of ApplyAnnotations: moves whatever safetensors cannot express into __torchd__. With
// `share_ties`, a tied tensor is stored only under its first name.
void MoveToAnnotations(Contents& contents, bool share_ties);

}  // namespace torchd
