#include "core/kernels/cpu.h"

#include <stdexcept>
#include <string>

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

bool CpuSupports(Precision precision) {
  using enum dnnl::cpu_isa;
  if (precision == Precision::kBf16) return CpuHas(avx512_core_bf16);
  if (precision == Precision::kInt8 || precision == Precision::kInt8WithoutBf16)
    return CpuHas(CpuHas(avx512_core) ? avx512_core_vnni : avx2_vnni);
  return CpuHas(avx2);
}

simd::Arithmetic ArithmeticFor(Precision precision) {
  if (precision == Precision::kAuto || !CpuSupports(precision))
    throw std::runtime_error("this CPU has no " + std::string(Name(precision)) + " instructions");
  if (precision == Precision::kInt8WithoutBf16) return simd::Arithmetic::kInt8;
  static_assert(static_cast<int>(simd::Arithmetic::kInt8InPairs) ==
                static_cast<int>(Precision::kInt7));
  return static_cast<simd::Arithmetic>(precision);
}

bool HasAmx() { return CpuHas(dnnl::cpu_isa::avx512_core_amx); }

bool HasSpareAdders() { return CpuHas(dnnl::cpu_isa::avx512_core) && __builtin_cpu_is("amd"); }

}  // namespace torchd
