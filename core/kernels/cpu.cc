#include "core/kernels/cpu.h"

#include <stdexcept>

#include "oneapi/dnnl/dnnl.hpp"

namespace torchd {
namespace {

bool CpuHas(dnnl::cpu_isa instructions) {
  const auto bits = static_cast<unsigned>(instructions);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

}  // namespace

const simd::Kernels& Simd() {
  static const simd::Kernels& kernels = []() -> const simd::Kernels& {
    if (!CpuHas(dnnl::cpu_isa::avx2)) throw std::runtime_error("this CPU lacks AVX2");
    return CpuHas(dnnl::cpu_isa::avx512_core) ? simd::avx512::kKernels : simd::avx2::kKernels;
  }();
  return kernels;
}

simd::Arithmetic ArithmeticFor(Precision precision) {
  const bool is_wide = &Simd() == &simd::avx512::kKernels;
  if (precision == Precision::kFp32) return simd::Arithmetic::kFloat;
  if (precision == Precision::kInt8) {
    return CpuHas(is_wide ? dnnl::cpu_isa::avx512_core_vnni : dnnl::cpu_isa::avx2_vnni)
               ? simd::Arithmetic::kInt8
               : simd::Arithmetic::kInt8InPairs;
  }
  if (!CpuSupports(precision)) throw std::runtime_error("this CPU has no bf16 instructions");
  return simd::Arithmetic::kBf16;
}

bool CpuSupports(Precision precision) {
  return CpuHas(precision == Precision::kBf16 ? dnnl::cpu_isa::avx512_core_bf16
                                              : dnnl::cpu_isa::avx2);
}

bool HasAmx() { return CpuHas(dnnl::cpu_isa::avx512_core_amx); }

}  // namespace torchd
