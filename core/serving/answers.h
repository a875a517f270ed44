#pragma once

#include "core/module/value.h"

namespace torchd {

// Whether two runs gave the same outputs, but for rounding. May throw.
// REQUIRES: the tensors are dense and on the CPU.
bool SameAnswers(const Values& a, const Values& b);

}  // namespace torchd
