// What R's torch_save adds to safetensors, in the metadata key __r__. See docs/formats.md.
#pragma once

#include <string_view>

#include "absl/status/status.h"

#include "core/format/contents.h"

namespace torchd {

// The name of the bytes of a serialized R object. They are no weight.
inline constexpr std::string_view kRObject = "__robj__";

bool IsFromR(const Metadata& metadata);

// Whether R saved a list, whose tensors are named by their addresses in memory.
bool IsRList(const Metadata& metadata);

// Gives the tensors the dtypes and requires_grad that the key says. The key stays.
absl::Status ApplyRLayout(Contents& contents);

// The reverse: makes the key true of the tensors that there are now. With `flat_complex`, complex
// ones become bytes, which is how R reads them.
absl::Status MoveToRLayout(Contents& contents, bool flat_complex);

}  // namespace torchd
