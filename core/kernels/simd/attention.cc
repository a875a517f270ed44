// One head of attention. Only a block of queries has its scores in memory at once.
#include <array>
#include <cmath>

#include "core/kernels/simd/functions.h"
#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

constexpr int64_t kQueriesAtOnce = 24;
constexpr int64_t kValuesAtOnce = 128;  // so that a panel of them stays in the L1 cache

// The odd vector keeps the rows out of each other's cache sets.
int64_t ScoresStride(int64_t keys) { return InWholeVectors(keys) + kLanes; }

// Turns one query's scores into weights, and returns the factor that makes their sum 1.
[[gnu::flatten]] float Softmax(const AttentionHead& head, int64_t query, int64_t keys,
                               float* scores) {
  const int64_t seen = head.is_causal ? Lesser(query + 1, keys) : keys;
  const float* const added = head.added.data != nullptr ? head.added[query] : nullptr;
  const uint8_t* const allowed = head.allowed.data != nullptr ? head.allowed[query] : nullptr;
  const float scale = head.scale;
  Floats largest = Splat(-INFINITY);
  ForEachVector(seen, [&](int64_t key, auto lanes) {
    constexpr bool kIsWhole = std::is_same_v<decltype(lanes), Whole>;
    Floats score = Load(scores + key) * scale;
    if (added != nullptr) score += lanes.Load(added + key);
    if (allowed != nullptr) {
      Bytes flags{};
      std::memcpy(&flags, allowed + key, kIsWhole ? kLanes : seen - key);
      score += Widened(flags) != 0 ? Floats{} : Splat(-INFINITY);
    }
    if (!kIsWhole) score = LaneNumbers() < static_cast<int>(seen - key) ? score : Splat(-INFINITY);
    largest = Max(score, largest);
    Store(scores + key, score);
  });
  const float most = Reduced(largest, Max);
  const float shift = most == -INFINITY ? 0 : most;
  Floats total{};
  for (int64_t key = 0; key < seen; key += kLanes) {
    const Floats weight = ExpOfNegative(Load(scores + key) - shift);
    total += weight;
    Store(scores + key, weight);
  }
  for (int64_t key = InWholeVectors(seen); key < keys; key += kLanes) Store(scores + key, Floats{});
  const float sum = Sum(total);
  return sum == 0 ? head.if_all_masked : 1 / sum;
}

// Calls body(first, count) for each panel of `columns`.
template <typename Body>
TORCHD_INLINE void ForEachPanel(int64_t columns, Body body) {
  for (int64_t first = 0; first < columns; first += kPanelWidth)
    body(first, Lesser(kPanelWidth, columns - first));
}

}  // namespace

int64_t AttentionScratch(int64_t keys, int64_t width, int64_t value_width) {
  return (InWholeVectors(keys) * width) + ((keys + kQueriesAtOnce) * InWholeVectors(value_width)) +
         (kQueriesAtOnce * ScoresStride(keys));
}

[[gnu::flatten]] void Attend(const AttentionHead& head, float* scratch) {
  float* const keys = scratch;
  const Rows<float> values{keys + (InWholeVectors(head.keys) * head.width),
                           InWholeVectors(head.value_width)};
  const Rows<float> sums{values[head.keys], values.stride};
  const Rows<float> scores{sums[kQueriesAtOnce], ScoresStride(head.keys)};
  const auto key_panel = [&](int64_t first) {
    return Rows<float>{keys + (first * head.width),
                       InWholeVectors(Lesser(kPanelWidth, head.keys - first))};
  };
  ForEachPanel(head.keys, [&](int64_t first, int64_t count) {
    const Rows<float> panel = key_panel(first);
    if (count < panel.stride) std::memset(panel.data, 0, head.width * panel.stride * sizeof(float));
    Transpose({head.key[first], head.key.stride}, count, head.width, panel);
  });
  for (int64_t key = 0; key < head.keys; ++key) {
    ForEachVector(head.value_width, [&](int64_t i, auto lanes) {
      Store(values[key] + i, lanes.Load(head.value[key] + i));
    });
  }

  std::array<const float*, kQueriesAtOnce> queries;
  std::array<const float*, kQueriesAtOnce> weights;
  std::array<float, kQueriesAtOnce> factors;
  for (int64_t i = 0; i < kQueriesAtOnce; ++i) weights[i] = scores[i];
  for (int64_t query = head.first_query; query < head.end_query; query += kQueriesAtOnce) {
    const int64_t rows = Lesser(kQueriesAtOnce, head.end_query - query);
    const int64_t seen = head.is_causal ? Lesser(query + rows, head.keys) : head.keys;
    for (int64_t i = 0; i < rows; ++i) queries[i] = head.query[query + i];
    ForEachPanel(seen, [&](int64_t first, int64_t count) {
      const Rows<float> panel = key_panel(first);
      MultiplyInto({.inputs = queries.data(),
                    .rows = rows,
                    .depth = head.width,
                    .weights = {panel.data, panel.stride},
                    .columns = count},
                   {scores.data + first, scores.stride}, false);
    });
    for (int64_t i = 0; i < rows; ++i) factors[i] = Softmax(head, query + i, seen, scores[i]);
    for (int64_t key = 0; key < seen; key += kValuesAtOnce) {
      ForEachPanel(head.value_width, [&](int64_t first, int64_t count) {
        MultiplyInto({.inputs = weights.data(),
                      .offset = key,
                      .rows = rows,
                      .depth = Lesser(kValuesAtOnce, seen - key),
                      .weights = {values[key] + first, values.stride},
                      .columns = count},
                     {sums.data + first, sums.stride}, key > 0);
      });
    }
    for (int64_t i = 0; i < rows; ++i) {
      ForEachVector(head.value_width, [&](int64_t column, auto lanes) {
        lanes.Store(head.output[query + i] + column, Load(sums[i] + column) * factors[i]);
      });
    }
  }
}

}  // namespace torchd::simd::TORCHD_ISA
