#include "core/tensor/clone.h"

#include "ATen/EmptyTensor.h"

#include "core/tensor/kind.h"

namespace torchd {

at::Tensor CloneTensor(const at::Tensor& source) {
  if (!source.defined()) return source;
  at::Tensor clone;
  if (source.layout() != at::kStrided || source.is_quantized() || source.is_nested() ||
      source.is_non_overlapping_and_dense()) {
    clone = source.clone();
  } else {
    // clone() would close the gaps and undo the overlaps, so this copies all that they span.
    const auto span = static_cast<int64_t>(
        at::detail::computeStorageNbytes(source.sizes(), source.strides(), /*itemsize=*/1));
    clone = source.as_strided({span}, {1}).clone().as_strided(source.sizes(), source.strides());
  }
  SetKind(clone, KindOf(source));
  return clone;
}

}  // namespace torchd
