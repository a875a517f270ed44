// Puts inputs and weights into the forms that the product reads.
#include <array>
#include <cfloat>
#include <cmath>

#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

constexpr int64_t kLargestRotation = 128;

// Without random signs, a rotation would gather the mean of positive values into one outlier.
constexpr auto kSigns = [] {
  std::array<float, kLargestRotation> signs{};
  uint32_t state = 1;
  for (float& sign : signs) {
    state = (state * 1664525U) + 1013904223U;
    sign = state >> 31U != 0 ? -1 : 1;
  }
  return signs;
}();

template <int kDistance = 1>
TORCHD_INLINE Floats RotatedWithinVector(Floats x) {
  x = Swapped<kDistance>(x) + (x * ((LaneNumbers() & kDistance) != 0 ? Splat(-1) : Splat(1)));
  if constexpr (2 * kDistance < kLanes) return RotatedWithinVector<2 * kDistance>(x);
  return x;
}

// Multiplies each block of kBlock values by a Hadamard matrix, and returns the largest result.
template <int64_t kBlock>
[[gnu::flatten]] float Rotate(const float* values, int64_t padded, float* rotated) {
  constexpr int64_t kVectors = kBlock / kLanes;
  Floats largest{};
  for (int64_t first = 0; first < padded; first += kBlock) {
    std::array<Floats, kVectors> block;
    Unrolled<kVectors>([&](auto i) {
      block[i] =
          RotatedWithinVector(Load(values + first + (i * kLanes)) * Load(&kSigns[i * kLanes]));
    });
    Unrolled<std::countr_zero(uint64_t{kVectors})>([&](auto stage) {
      Unrolled<kVectors>([&](auto i) {
        const int64_t other = i | (1 << stage);
        if (other != i) block[i] += std::exchange(block[other], block[i] - block[other]);
      });
    });
    Unrolled<kVectors>([&](auto i) {
      largest = Larger(largest, block[i]);
      Store(rotated + first + (i * kLanes), block[i]);
    });
  }
  return Reduced(largest, Larger);
}

TORCHD_INLINE void StoreLowBytes(uint8_t* to, Floats words) {
#ifdef __AVX512F__
  _mm_storeu_epi8(to, _mm512_maskz_cvtepi32_epi8(~0, std::bit_cast<__m512i>(words)));
#else
  const auto halves = std::bit_cast<Ints>(
      _mm256_shuffle_epi8(std::bit_cast<__m256i>(words), _mm256_set1_epi32(0x0C080400)));
  const auto both = __builtin_shufflevector(halves, halves, 0, 4);
  std::memcpy(to, &both, sizeof both);
#endif
}

}  // namespace

[[gnu::flatten]] void Transpose(Rows<const float> from, int64_t rows, int64_t columns,
                                Rows<float> to) {
  ForEachVector(rows, [&](int64_t row, auto down) {
    ForEachVector(columns, [&](int64_t column, auto across) {
      std::array<Floats, kLanes> block;
      Unrolled<kLanes>(
          [&](auto i) { block[i] = across.Load(from[Lesser(row + i, rows - 1)] + column); });
      // Interleaving the two halves of the rows, once for each bit of a lane's number, transposes.
      Unrolled<std::countr_zero(uint64_t{kLanes})>([&](auto) {
        const std::array<Floats, kLanes> old = block;
        Unrolled<kLanes>([&](auto i) {
          constexpr int kHalf = decltype(i)::value % 2 * kLanes / 2;
          block[i] = Shuffled<[](int lane) { return kHalf + (lane / 2) + (lane % 2 * kLanes); }>(
              old[i / 2], old[(i + kLanes) / 2]);
        });
      });
      Unrolled<kLanes>([&](auto i) {
        if (column + i < columns) down.Store(to[column + i] + row, block[i]);
      });
    });
  });
}

void RoundToBf16(const float* values, int64_t count, float* words) {
  for (int64_t i = 0; i < count; i += 2 * kLanes) {
    const Floats low = Part(count - i).Load(values + i);
    const Floats high =
        count - i > kLanes ? Part(count - i - kLanes).Load(values + i + kLanes) : Floats{};
    Part((count - i + 1) / 2).Store(words + (i / 2), InBf16(low, high));
  }
}

void Quantize(const float* values, int64_t count, int64_t padded, float limit, float* scratch,
              float* words) {
  if (count < padded) {
    std::memcpy(scratch, values, count * sizeof(float));
    std::memset(scratch + count, 0, (padded - count) * sizeof(float));
    values = scratch;
  }
  const int64_t block = Lesser(padded & -padded, kLargestRotation);
  const auto rotate = block == 32 ? Rotate<32> : block == 64 ? Rotate<64> : Rotate<128>;
  const float step = rotate(values, padded, scratch) / limit;
  const float inverse = step >= FLT_MIN ? 1 / step : 0;
  auto* const bytes = reinterpret_cast<uint8_t*>(words);
  for (int64_t i = 0; i < padded; i += kLanes) {
    constexpr float kRounder = 0x1.8p23F + 128;  // leaves the nearest integer in the low byte
    StoreLowBytes(bytes + i, (Load(scratch + i) * inverse) + kRounder);
  }
  // The rotation has made the values longer by the root of the block's size.
  words[padded / 4] = step <= FLT_MAX ? step / __builtin_sqrtf(static_cast<float>(block)) : NAN;
}

}  // namespace torchd::simd::TORCHD_ISA
