#pragma once

#include <optional>

#include "core/module/value.h"
#include "core/tensor/distance.h"

namespace torchd {

// Whether two runs gave the same outputs, but for rounding. With `is_coarse`, they were worked
// out in less precision than their dtype has. May throw.
// REQUIRES: the tensors are dense and on the CPU.
bool SameAnswers(const Values& a, const Values& b, bool is_coarse = false);

// The same, but each column of an output is judged by its own largest value.
bool SameColumns(const Values& a, const Values& b, bool is_coarse);

// How far `other` is from `reference`; nothing if their names, shapes or texts differ. As above.
std::optional<Distance> DistanceBetween(const Values& reference, const Values& other);

// A number or a bool as a tensor; undefined for a string or None. May throw.
at::Tensor AsTensor(const Value& value);

}  // namespace torchd
