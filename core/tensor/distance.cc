#include "core/tensor/distance.h"

#include <algorithm>
#include <cmath>

namespace torchd {
namespace {

// Converts to double, real or complex. LibTorch cannot convert F4, so its raw bytes are compared.
at::Tensor Widened(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat4_e2m1fn_x2) return tensor.view(at::kByte).to(at::kDouble);
  return tensor.to(tensor.is_complex() ? at::kComplexDouble : at::kDouble);
}

}  // namespace

void Distance::Add(const at::Tensor& reference, const at::Tensor& other) {
  if (reference.numel() == 0) return;
  const at::Tensor from = Widened(reference);
  const at::Tensor to = Widened(other);
  // A double cannot tell large integers apart.
  const bool are_long = reference.scalar_type() == at::kLong && other.scalar_type() == at::kLong;
  const at::Tensor same =
      are_long ? reference.eq(other) : from.eq(to).logical_or(from.isnan().logical_and(to.isnan()));
  const at::Tensor change = to.sub(from).abs().nan_to_num(HUGE_VAL, HUGE_VAL).masked_fill(same, 0);
  differing_ += same.numel() - same.sum().item<int64_t>();
  largest_ = std::max(largest_, change.max().item<double>());
  change_ = std::hypot(change_, change.norm().item<double>());
  reference_ = std::hypot(reference_, from.abs().nan_to_num(0, 0).norm().item<double>());
}

double Distance::relative() const {
  if (change_ == 0) return 0;
  return reference_ == 0 ? HUGE_VAL : change_ / reference_;
}

}  // namespace torchd
