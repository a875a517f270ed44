// What R's torch_save adds to safetensors, in the metadata key __r__. See
// docs/reference/checkpoints.md.
#pragma once

#include <string_view>

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

inline constexpr const char* kRKey = "__r__";

// The name of a tensor that holds a serialized R object, and is not a weight.
inline constexpr std::string_view kRObject = "__robj__";

bool IsFromR(const Metadata& metadata);

// Whether R saved a list, whose tensors are named by their addresses in memory.
bool IsRList(const Metadata& metadata);

// Sets the tensors' dtypes and requires_grad from __r__, which stays in the metadata.
absl::Status ApplyRLayout(Contents& contents);

// The inverse: updates __r__ to describe the current tensors. With `flat_complex`, complex tensors
// become U8, which is how R expects them.
absl::Status MoveToRLayout(Contents& contents, bool flat_complex);

}  // namespace torchd
