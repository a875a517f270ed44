// Accumulates the difference between tensors.
#pragma once

#include <cstdint>

#include "ATen/core/Tensor.h"

namespace torchd {

// NaN equals NaN, and is infinitely far from anything else.
class Distance {
 public:
  // May throw. REQUIRES: both tensors have the same shape, and are on the CPU.
  void Add(const at::Tensor& reference, const at::Tensor& other);

  int64_t differing() const { return differing_; }
  double largest() const { return largest_; }

  // The Euclidean norm of the difference, divided by the norm of the reference.
  double relative() const;

 private:
  int64_t differing_ = 0;
  double largest_ = 0;
  double change_ = 0;
  double reference_ = 0;
};

}  // namespace torchd
