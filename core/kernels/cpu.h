// What this CPU can do. oneDNN's variable ONEDNN_MAX_CPU_ISA hides newer instructions from all of
// it. Internal to core/kernels.
#pragma once

#include "core/kernels/precision.h"
#include "core/kernels/simd/kernels.h"

namespace torchd {

// Throws if the CPU lacks AVX2.
const simd::Kernels& Simd();

// Throws if the CPU lacks the instructions.
simd::Arithmetic ArithmeticFor(Precision precision);

bool HasAmx();

// Whether the CPU has AVX-512, and adds vectors at full speed while it multiplies others.
bool HasSpareAdders();

}  // namespace torchd
