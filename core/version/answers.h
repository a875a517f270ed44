#pragma once

#include <optional>

#include "core/module/value.h"
#include "core/tensor/distance.h"

namespace torchd {

// Whether two runs gave the same outputs, apart from rounding. `is_coarse` says that they were
// computed in a lower precision than their dtype. May throw.
// REQUIRES: the tensors are dense and on the CPU.
bool SameAnswers(const Values& a, const Values& b, bool is_coarse = false);

// Like SameAnswers, but each column's tolerance is relative to that column's largest value.
bool SameColumns(const Values& a, const Values& b, bool is_coarse);

// How far `other` is from `reference`; nullopt if their names, shapes or strings differ. May throw,
// and has the same requirement as SameAnswers.
std::optional<Distance> DistanceBetween(const Values& reference, const Values& other);

// A number or a bool as a tensor; undefined for a string or None. May throw.
at::Tensor AsTensor(const Value& value);

}  // namespace torchd
