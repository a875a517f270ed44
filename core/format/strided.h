// A tensor's row-major bytes, from a view of a storage.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"

#include "core/format/derived_source.h"
#include "core/format/dtype.h"

namespace torchd {

// As PyTorch describes one. Everything counts elements of `element_size` bytes.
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

// Refuses a view that leaves its storage.
absl::StatusOr<SharedBytes> ViewOf(SharedBytes storage, const StridedView& view);

}  // namespace torchd
