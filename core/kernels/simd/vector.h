// One vector register of the instruction set that this file is being compiled for.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/kernels/simd/kernels.h"

#define TORCHD_INLINE [[gnu::always_inline]] inline

#ifdef __AVX512F__
#define TORCHD_ISA avx512
#else
#define TORCHD_ISA avx2
#endif

namespace torchd::simd::TORCHD_ISA {

#ifdef __AVX512F__
inline constexpr int64_t kLanes = 16;
inline constexpr int64_t kPanelVectors = 4;
#else
inline constexpr int64_t kLanes = 8;
inline constexpr int64_t kPanelVectors = 2;
#endif
inline constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

using Floats [[gnu::vector_size(kLanes * 4)]] = float;
using Ints [[gnu::vector_size(kLanes * 4)]] = int32_t;
using Bits [[gnu::vector_size(kLanes * 4)]] = uint32_t;
using Bytes [[gnu::vector_size(kLanes)]] = uint8_t;

// Subtracting zero changes no float, so only the broadcast remains.
TORCHD_INLINE Floats Splat(float value) { return value - Floats{}; }

TORCHD_INLINE Floats Load(const float* from) {
  Floats vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
TORCHD_INLINE void Store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

// Calls `body` with each index below kCount as a constant, which keeps arrays in registers.
template <int64_t kCount, typename Body>
TORCHD_INLINE void Unrolled(Body body) {
  [&]<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int64_t, kIndex>()), ...);
  }(std::make_integer_sequence<int64_t, kCount>());
}

// Lane i of the result is lane `kSource(i)` of `a` followed by `b`.
template <auto kSource>
TORCHD_INLINE Floats Shuffled(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, kSource(kLane)...);
  }(std::make_integer_sequence<int, kLanes>());
}

template <int kDistance>
TORCHD_INLINE Floats Swapped(Floats vector) {
  return Shuffled<[](int lane) { return lane ^ kDistance; }>(vector, vector);
}

TORCHD_INLINE Ints LaneNumbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>());
}

// The first lanes of a vector. It reads zeros in the others, and touches no memory there.
class Part {
 public:
#ifdef __AVX512F__
  TORCHD_INLINE explicit Part(int64_t count)
      : mask_(count < kLanes ? (1U << count) - 1 : 0xFFFFU) {}
  TORCHD_INLINE Floats Load(const float* from) const { return _mm512_maskz_loadu_ps(mask_, from); }
  TORCHD_INLINE void Store(float* to, Floats all) const { _mm512_mask_storeu_ps(to, mask_, all); }
  TORCHD_INLINE Floats Keep(Floats all) const { return _mm512_maskz_mov_ps(mask_, all); }

 private:
  __mmask16 mask_;
#else
  TORCHD_INLINE explicit Part(int64_t count)
      : mask_(std::bit_cast<__m256i>(LaneNumbers() <
                                     static_cast<int>(count < kLanes ? count : kLanes))) {}
  TORCHD_INLINE Floats Load(const float* from) const { return _mm256_maskload_ps(from, mask_); }
  TORCHD_INLINE void Store(float* to, Floats all) const { _mm256_maskstore_ps(to, mask_, all); }
  TORCHD_INLINE Floats Keep(Floats all) const {
    return _mm256_and_ps(all, _mm256_castsi256_ps(mask_));
  }

 private:
  __m256i mask_;
#endif
};

struct Whole {
  TORCHD_INLINE static Floats Load(const float* from) { return TORCHD_ISA::Load(from); }
  TORCHD_INLINE static void Store(float* to, Floats all) { TORCHD_ISA::Store(to, all); }
  TORCHD_INLINE static Floats Keep(Floats all) { return all; }
};

// Calls body(index, lanes) for each vector of `count` floats. `lanes` is a Whole, or lastly a Part.
template <typename Body>
TORCHD_INLINE void ForEachVector(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, Whole());
  if (index < count) body(index, Part(count - index));
}

// These give `b` where either is NaN.
#ifdef __AVX512F__
TORCHD_INLINE Floats Max(Floats a, Floats b) { return _mm512_maskz_max_ps(~0, a, b); }
TORCHD_INLINE Floats Min(Floats a, Floats b) { return _mm512_maskz_min_ps(~0, a, b); }
#else
TORCHD_INLINE Floats Max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TORCHD_INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

TORCHD_INLINE Ints Widened(Bytes bytes) {
#ifdef __AVX512F__
  return std::bit_cast<Ints>(_mm512_maskz_cvtepu8_epi32(~0, std::bit_cast<__m128i>(bytes)));
#else
  return std::bit_cast<Ints>(_mm256_cvtepu8_epi32(_mm_loadu_si64(&bytes)));
#endif
}

// All of `low` and then all of `high`. REQUIRES: the CPU has AVX-512's BF16 instructions.
TORCHD_INLINE Floats InBf16(Floats low, Floats high) {
  Floats both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low), "v"(high));
  return both;
}

TORCHD_INLINE Floats Abs(Floats x) {
  return std::bit_cast<Floats>(std::bit_cast<Ints>(x) & INT32_MAX);
}

// The larger absolute value, where NaN is the largest of all. REQUIRES: `largest` has no sign.
TORCHD_INLINE Floats Larger(Floats largest, Floats x) {
  const auto a = std::bit_cast<Ints>(largest);
  const auto b = std::bit_cast<Ints>(Abs(x));
  return std::bit_cast<Floats>(a > b ? a : b);
}

template <int kDistance = kLanes / 2, typename Combine>
TORCHD_INLINE float Reduced(Floats vector, Combine combine) {
  vector = combine(vector, Swapped<kDistance>(vector));
  if constexpr (kDistance > 1) return Reduced<kDistance / 2>(vector, combine);
  return vector[0];
}

TORCHD_INLINE float Sum(Floats vector) {
  return Reduced(vector, [](Floats a, Floats b) { return a + b; });
}

TORCHD_INLINE int64_t Lesser(int64_t a, int64_t b) { return a < b ? a : b; }
TORCHD_INLINE int64_t PartsIn(int64_t count, int64_t part) { return (count + part - 1) / part; }
TORCHD_INLINE int64_t InWholeVectors(int64_t count) { return PartsIn(count, kLanes) * kLanes; }

}  // namespace torchd::simd::TORCHD_ISA
