#include "core/format/strided.h"

#include <cstring>
#include <string>
#include <utility>

namespace torchd {
namespace {

void FlipSigns(const StridedView& view, std::string& bytes) {
  const bool is_complex = ClassOf(view.dtype) == DTypeClass::kComplex;
  const size_t part_size = BitWidth(RealPartOf(view.dtype)) / 8;
  for (size_t part = 0; part < bytes.size() / part_size; ++part) {
    char& last = bytes[((part + 1) * part_size) - 1];
    if (view.negated != (view.conjugated && is_complex && part % 2 == 1))
      last = static_cast<char>(static_cast<unsigned char>(last) ^ 0x80U);
  }
}

absl::StatusOr<std::string> Gather(const ByteSource& span, const StridedView& view, uint64_t size) {
  ABSL_ASSIGN_OR_RETURN(const std::string from, ReadAll(span));
  std::string bytes(size, '\0');
  Shape index(view.sizes.size());
  int64_t element = 0;
  for (uint64_t done = 0; done < size; done += view.element_size) {
    std::memcpy(&bytes[done], &from[element * view.element_size], view.element_size);
    for (size_t dim = index.size(); dim-- > 0;) {
      if (++index[dim] < view.sizes[dim]) {
        element += view.strides[dim];
        break;
      }
      element -= view.strides[dim] * (view.sizes[dim] - 1);
      index[dim] = 0;
    }
  }
  if (view.conjugated || view.negated) FlipSigns(view, bytes);
  return bytes;
}

}  // namespace

absl::StatusOr<SharedBytes> ViewOf(SharedBytes storage, const StridedView& view) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t size,
                        ByteSize(view.dtype == DType::kF4 ? DType::kU8 : view.dtype, view.sizes));
  if (size == 0) return Slice(std::move(storage), 0, 0);
  const bool has_sign_bit =
      ClassOf(RealPartOf(view.dtype)) == DTypeClass::kFloat && BitWidth(view.dtype) >= 16;
  if ((view.conjugated || view.negated) && !has_sign_bit)
    return InvalidArgument("it is a negated view of ", Name(view.dtype));

  const auto available = static_cast<int64_t>(storage->size()) / view.element_size;
  bool fits = view.sizes.size() == view.strides.size() && view.offset >= 0;
  bool is_dense = !view.conjugated && !view.negated;
  int64_t last = view.offset;
  int64_t dense_stride = 1;
  for (size_t dim = view.sizes.size(); fits && dim-- > 0;) {
    int64_t step = 0;
    fits = view.strides[dim] >= 0 &&
           !__builtin_mul_overflow(view.strides[dim], view.sizes[dim] - 1, &step) &&
           !__builtin_add_overflow(last, step, &last);
    is_dense &= view.sizes[dim] == 1 || view.strides[dim] == dense_stride;
    dense_stride *= view.sizes[dim];
  }
  if (!fits || last >= available) {
    return InvalidArgument("its sizes ", Describe(view.sizes), ", strides ", Describe(view.strides),
                           " and offset ", view.offset, " do not fit its storage of ", available,
                           " elements");
  }
  SharedBytes span = Slice(std::move(storage), view.offset * view.element_size,
                           (last + 1 - view.offset) * view.element_size);
  if (is_dense) return span;
  return Deferred(size, [span, view, size] { return Gather(*span, view, size); });
}

}  // namespace torchd
