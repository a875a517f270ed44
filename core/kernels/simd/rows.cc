// Loops over one token's features.
#include <array>
#include <cmath>

#include "core/kernels/simd/functions.h"
#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

// The mean of term(value). Adding in runs keeps the rounding error of a long row small.
template <typename Term>
TORCHD_INLINE float MeanOf(const float* values, int64_t count, Term term) {
  constexpr int64_t kRun = 1024;
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Floats sum{};
    Floats other{};  // a second chain of additions, which runs beside the first
    ForEachVector(Lesser(kRun, count - first), [&](int64_t i, auto lanes) {
      sum = std::exchange(other, sum + lanes.Keep(term(lanes.Load(values + first + i))));
    });
    total += Sum(sum + other);
  }
  return static_cast<float>(total / static_cast<double>(count));
}

}  // namespace

[[gnu::flatten]] void Dot(Rows<const float> matrix, int64_t rows, const float* vector,
                          int64_t depth, float* dots) {
  // Memory is read faster in several places at once.
  constexpr int64_t kStreams = 8;
  const int64_t each = PartsIn(rows, kStreams);
  for (int64_t first = 0; first < each; ++first) {
    const auto row = [&](int64_t stream) { return Lesser((stream * each) + first, rows - 1); };
    std::array<Floats, kStreams> sums{};
    ForEachVector(depth, [&](int64_t k, auto lanes) {
      const Floats factors = lanes.Load(vector + k);
      Unrolled<kStreams>([&](auto i) { sums[i] += lanes.Load(matrix[row(i)] + k) * factors; });
    });
    Unrolled<kStreams>([&](auto i) { dots[row(i)] = Sum(sums[i]); });
  }
}

[[gnu::flatten]] void Normalize(const Normalization& norm, const float* input, float* output) {
  const auto [weight, bias, width, epsilon, centers] = norm;
  float mean = 0;
  if (centers) {
    // Measuring from the first value gives a flat row its exact mean.
    mean = input[0] + MeanOf(input, width, [&](Floats x) { return x - input[0]; });
  }
  const float variance = MeanOf(input, width, [&](Floats x) { return (x - mean) * (x - mean); });
  const float factor = 1 / __builtin_sqrtf(variance + epsilon);
  ForEachVector(width, [&](int64_t i, auto lanes) {
    Floats value = (lanes.Load(input + i) - mean) * factor;
    if (weight != nullptr) value *= lanes.Load(weight + i);
    if (bias != nullptr) value += lanes.Load(bias + i);
    lanes.Store(output + i, value);
  });
}

[[gnu::flatten]] void SoftmaxOfRow(const float* scores, int64_t count, float* weights) {
  Floats largest = Splat(-INFINITY);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    largest = lanes.Keep(Splat(1)) != 0 ? Max(lanes.Load(scores + i), largest) : largest;
  });
  const float most = Reduced(largest, Max);
  Floats total{};
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats weight = lanes.Keep(ExpOfNegative(lanes.Load(scores + i) - most));
    total += weight;
    lanes.Store(weights + i, weight);
  });
  const float factor = 1 / Sum(total);
  ForEachVector(count, [&](int64_t i, auto lanes) {
    lanes.Store(weights + i, lanes.Load(weights + i) * factor);
  });
}

[[gnu::flatten]] void Step(const Cell& cell) {
  const Rows<const float> from_input{cell.from_input, cell.width};
  const Rows<const float> from_hidden{cell.from_hidden, cell.width};
  ForEachVector(cell.width, [&](int64_t i, auto lanes) {
    const auto gate = [&](int64_t index) {
      return lanes.Load(from_input[index] + i) + lanes.Load(from_hidden[index] + i);
    };
    if (cell.memory != nullptr) {
      const Floats memory =
          (Sigmoid(gate(1)) * lanes.Load(cell.memory + i)) + (Sigmoid(gate(0)) * Tanh(gate(2)));
      lanes.Store(cell.memory + i, memory);
      lanes.Store(cell.hidden + i, Sigmoid(gate(3)) * Tanh(memory));
    } else {
      const Floats fresh =
          Tanh(lanes.Load(from_input[2] + i) + (Sigmoid(gate(0)) * lanes.Load(from_hidden[2] + i)));
      lanes.Store(cell.hidden + i,
                  fresh + (Sigmoid(gate(1)) * (lanes.Load(cell.hidden + i) - fresh)));
    }
  });
}

}  // namespace torchd::simd::TORCHD_ISA
