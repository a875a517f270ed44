// Reads a strided view of a storage as row-major bytes.
#pragma once

#include <cstdint>

#include "core/base/status.h"
#include "core/format/derived_source.h"
#include "core/format/dtype.h"

namespace torchd {

// The offset, sizes and strides count elements of `element_size` bytes, as in PyTorch.
struct StridedView {
  DType dtype = DType::kF32;
  int64_t element_size = 4;
  int64_t offset = 0;
  Shape sizes;
  Shape strides;
  bool conjugated = false;
  bool negated = false;

  auto operator<=>(const StridedView&) const = default;
};

// Refuses a view that reaches outside `storage`.
absl::StatusOr<SharedBytes> ViewOf(SharedBytes storage, const StridedView& view);

}  // namespace torchd
