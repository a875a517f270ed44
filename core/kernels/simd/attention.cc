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

// Turns one query's scores into weights in the head's arithmetic, and returns the factor that makes
// their sum 1.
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
  const bool rounds = kLanes == 16 && head.arithmetic == Arithmetic::kBf16;
  const auto store = [&](int64_t key, Floats weights) {
    rounds ? Part(kLanes / 2).Store(scores + (key / 2), InBf16(weights, weights))
           : Store(scores + key, weights);
  };
  Floats total{};
  for (int64_t key = 0; key < seen; key += kLanes) {
    const Floats weight = ExpOfNegative(Load(scores + key) - shift);
    total += weight;
    store(key, weight);
  }
  for (int64_t key = InWholeVectors(seen); key < keys; key += kLanes) store(key, Floats{});
  const float sum = Sum(total);
  return sum == 0 ? head.if_all_masked : 1 / sum;
}

// Calls body(first, count) for each panel of `columns`.
template <typename Body>
TORCHD_INLINE void ForEachPanel(int64_t columns, Body body) {
  for (int64_t first = 0; first < columns; first += kPanelWidth)
    body(first, Lesser(kPanelWidth, columns - first));
}

// Each word has a value of `even` and then that of `odd`.
TORCHD_INLINE Floats PairedInBf16(Floats even, Floats odd) {
  using Halves [[gnu::vector_size(sizeof(Floats))]] = uint16_t;
  const auto both = std::bit_cast<Halves>(InBf16(even, odd));
  return [&]<int... kHalf>(std::integer_sequence<int, kHalf...>) {
    return std::bit_cast<Floats>(
        __builtin_shufflevector(both, both, (kHalf / 2) + (kHalf % 2 * kLanes)...));
  }(std::make_integer_sequence<int, 2 * kLanes>());
}

// A head's keys and values in the form that the product reads, and room for a block of queries.
class PackedHead {
 public:
  PackedHead(const AttentionHead& head, float* scratch)
      : head_(head),
        per_word_(head.arithmetic == Arithmetic::kBf16 ? 2 : 1),
        words_(PartsIn(head.width, per_word_)),
        keys_(scratch),
        values_{keys_ + (InWholeVectors(head.keys) * head.width), InWholeVectors(head.value_width)},
        sums_{values_[head.keys], values_.stride},
        scores_{sums_[kQueriesAtOnce], ScoresStride(head.keys)},
        rounded_{scores_[kQueriesAtOnce], words_} {
    ForEachPanel(head.keys, [&](int64_t first, int64_t count) {
      const Rows<float> panel = KeysFrom(first);
      if (count < panel.stride) std::memset(panel.data, 0, words_ * panel.stride * sizeof(float));
      Transpose(InWords({head.key[first], head.key.stride}, count), count, words_, panel);
    });
    for (int64_t key = 0; key < head.keys; key += per_word_) {
      float* const packed = values_[key >> (per_word_ - 1)];
      ForEachVector(head.value_width, [&](int64_t i, auto lanes) {
        Floats word = lanes.Load(head.value[key] + i);
        if (per_word_ == 2)
          word = PairedInBf16(word,
                              key + 1 < head.keys ? lanes.Load(head.value[key + 1] + i) : Floats{});
        Store(packed + i, word);
      });
    }
  }

  void Attend(int64_t query, int64_t rows) const {
    const int64_t seen = head_.is_causal ? Lesser(query + rows, head_.keys) : head_.keys;
    std::array<const float*, kQueriesAtOnce> inputs;
    Product product{
        .arithmetic = head_.arithmetic, .inputs = inputs.data(), .rows = rows, .depth = words_};
    const Rows<const float> queries = InWords({head_.query[query], head_.query.stride}, rows);
    for (int64_t i = 0; i < rows; ++i) inputs[i] = queries[i];
    ForEachPanel(seen, [&](int64_t first, int64_t count) {
      product.weights = {KeysFrom(first).data, KeysFrom(first).stride};
      product.columns = count;
      MultiplyInto(product, {scores_.data + first, scores_.stride}, false);
    });

    std::array<float, kQueriesAtOnce> factors;
    for (int64_t i = 0; i < rows; ++i) {
      factors[i] = Softmax(head_, query + i, seen, scores_[i]);
      inputs[i] = scores_[i];
    }

    const int64_t depth = PartsIn(seen, per_word_);
    for (product.offset = 0; product.offset < depth; product.offset += kValuesAtOnce) {
      product.depth = Lesser(kValuesAtOnce, depth - product.offset);
      ForEachPanel(head_.value_width, [&](int64_t first, int64_t count) {
        product.weights = {values_[product.offset] + first, values_.stride};
        product.columns = count;
        MultiplyInto(product, {sums_.data + first, sums_.stride}, product.offset > 0);
      });
    }
    for (int64_t i = 0; i < rows; ++i) {
      ForEachVector(head_.value_width, [&](int64_t column, auto lanes) {
        lanes.Store(head_.output[query + i] + column, Load(sums_[i] + column) * factors[i]);
      });
    }
  }

 private:
  Rows<float> KeysFrom(int64_t first) const {
    return {keys_ + (first * words_), InWholeVectors(Lesser(kPanelWidth, head_.keys - first))};
  }

  // For queries or keys. The result lasts until the next call.
  Rows<const float> InWords(Rows<const float> rows, int64_t count) const {
    if (per_word_ == 1) return rows;
    for (int64_t i = 0; i < count; ++i) RoundToBf16(rows[i], head_.width, rounded_[i]);
    return {rounded_.data, rounded_.stride};
  }

  const AttentionHead& head_;
  const int64_t per_word_;
  const int64_t words_;  // of a query or a key
  float* const keys_;
  const Rows<float> values_, sums_, scores_, rounded_;
};

}  // namespace

int64_t AttentionScratch(int64_t keys, int64_t width, int64_t value_width) {
  return ((InWholeVectors(keys) + kPanelWidth + kQueriesAtOnce) * InWholeVectors(width)) +
         ((keys + kQueriesAtOnce) * InWholeVectors(value_width)) +
         (kQueriesAtOnce * ScoresStride(keys));
}

[[gnu::flatten]] void Attend(const AttentionHead& head, float* scratch) {
  const PackedHead packed(head, scratch);
  for (int64_t query = head.first_query; query < head.end_query; query += kQueriesAtOnce)
    packed.Attend(query, Lesser(kQueriesAtOnce, head.end_query - query));
}

}  // namespace torchd::simd::TORCHD_ISA
