// Public; see docs/reference/library.md.
#pragma once

#include "ATen/core/Tensor.h"

namespace torchd {

// A copy with the same strides and kind, through which gradients flow back. May throw.
at::Tensor CloneTensor(const at::Tensor& source);

}  // namespace torchd
