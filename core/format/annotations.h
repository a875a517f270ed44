// What safetensors cannot say, kept in the metadata key __torchd__. See docs/formats.md.
#pragma once

#include "absl/status/status.h"

#include "core/format/contents.h"

namespace torchd {

// Takes the key out of the metadata, and applies what it says to the tensors.
absl::Status ApplyAnnotations(Contents& contents);

// The reverse: leaves only what safetensors can hold, and the key if there is anything to say. With
// `share_ties`, tied tensors stay under their first name alone.
void MoveToAnnotations(Contents& contents, bool share_ties);

}  // namespace torchd
