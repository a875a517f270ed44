#pragma once

#include "ATen/core/ivalue.h"

namespace torchd {

// Makes each method read each submodule once. Saved code reads a ModuleList anew for every member,
// and LibTorch's alias analysis visits all members at every read, which takes quadratic time.
// REQUIRES: no method has run or been inlined.
void MergeSubmoduleReads(const c10::ivalue::Object& module);

}  // namespace torchd
