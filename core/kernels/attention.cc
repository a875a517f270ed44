#include <algorithm>
#include <array>
#include <cmath>

#include "ATen/ExpandUtils.h"
#include "ATen/ops/empty_like.h"
#include "ATen/ops/scaled_dot_product_attention.h"

#include "core/kernels/operators.h"
#include "core/kernels/primitive.h"
#include "core/kernels/vectors.h"

namespace torchd {
namespace {

// Products are made in blocks of six rows by two vectors, which fill the registers of AVX2.
constexpr int64_t kBlockRows = 6;
constexpr int64_t kWidestBlock = 32;
constexpr int64_t kMaxKeys = 512;  // past this, a head's keys and values leave the cache

template <typename Element>
struct Rows {
  Element* data = nullptr;
  int64_t stride = 0;

  Element* operator[](int64_t row) const { return data + (row * stride); }
};

struct AttentionHead {
  Rows<const float> query, key, value;
  Rows<const float> added;      // a float mask, if there is one
  Rows<const uint8_t> allowed;  // a bool mask, if there is one
  Rows<float> output;
  int64_t queries, keys, width;
  float scale;
  bool is_causal;
};

template <int64_t kColumns>
int64_t InWholeBlocks(int64_t count) {
  return (count + kColumns - 1) / kColumns * kColumns;
}

using BlockRows = std::array<const float*, kBlockRows>;
template <int64_t kColumns>
using Block = std::array<std::array<float, kColumns>, kBlockRows>;

template <int64_t kColumns>
[[gnu::always_inline]] inline Block<kColumns> MultiplyBlock(const BlockRows& left,
                                                            Rows<const float> right,
                                                            int64_t depth) {
  Block<kColumns> sums;  // GCC would zero it in memory, which is slow
#pragma GCC unroll 6
  for (int64_t row = 0; row < kBlockRows; ++row) {
#pragma omp simd
    for (int64_t i = 0; i < kColumns; ++i) sums[row][i] = left[row][0] * right[0][i];
  }
  for (int64_t k = 1; k < depth; ++k) {
#pragma GCC unroll 6
    for (int64_t row = 0; row < kBlockRows; ++row) {
#pragma omp simd
      for (int64_t i = 0; i < kColumns; ++i) sums[row][i] += left[row][k] * right[k][i];
    }
  }
  return sums;
}

// Softmax of one query's scores, in place. Returns the normalising factor for the caller to apply.
// As in LibTorch, a query whose keys are all masked gets zeros.
[[gnu::always_inline]] inline float SoftmaxRow(const AttentionHead& head, int64_t query,
                                               int64_t keys, int64_t padded,
                                               float* __restrict scores) {
  if (head.added.data != nullptr) {
    for (int64_t i = 0; i < keys; ++i) scores[i] += head.added[query][i];
  } else if (head.allowed.data != nullptr) {
    const uint8_t* const allowed = head.allowed[query];
#pragma omp simd
    for (int64_t i = 0; i < keys; ++i) scores[i] += allowed[i] != 0 ? 0 : -INFINITY;
  }
  std::fill(scores + (head.is_causal ? std::min(query + 1, keys) : keys), scores + padded,
            -INFINITY);
  float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
  for (int64_t i = 0; i < padded; ++i) largest = scores[i] > largest ? scores[i] : largest;
  if (largest == -INFINITY) largest = 0;
  float total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < padded; ++i) {
    scores[i] = ExpOfNegative(scores[i] - largest);
    total += scores[i];
  }
  return total == 0 ? 0 : 1 / total;
}

// `scratch` has room for the keys and for a block's rows of scores.
template <int64_t kColumns>
[[gnu::always_inline]] inline void AttendOneHead(const AttentionHead& head,
                                                 float* __restrict scratch) {
  const int64_t padded = InWholeBlocks<kColumns>(head.keys);
  const Rows<float> transposed{scratch, padded};
  const Rows<float> scores{transposed[head.width], padded};
  for (int64_t key = 0; key < head.keys; ++key) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < head.width; ++i) transposed[i][key] = head.key[key][i] * head.scale;
  }
  for (int64_t i = 0; i < head.width; ++i)
    std::fill(transposed[i] + head.keys, transposed[i] + padded, 0);
  for (int64_t first = 0; first < head.queries; first += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, head.queries - first);
    const int64_t keys = head.is_causal ? std::min(first + rows, head.keys) : head.keys;
    BlockRows queries{};
    BlockRows weights{};
    for (int64_t row = 0; row < kBlockRows; ++row) {
      queries[row] = head.query[first + std::min(row, rows - 1)];
      weights[row] = scores[row];
    }
    for (int64_t column = 0; column < keys; column += kColumns) {
      const auto block =
          MultiplyBlock<kColumns>(queries, {transposed.data + column, padded}, head.width);
      for (int64_t row = 0; row < kBlockRows; ++row)
        std::ranges::copy(block[row], scores[row] + column);
    }
    std::array<float, kBlockRows> factors{};
    for (int64_t row = 0; row < rows; ++row)
      factors[row] =
          SoftmaxRow(head, first + row, keys, InWholeBlocks<kColumns>(keys), scores[row]);
    for (int64_t column = 0; column < head.width; column += kColumns) {
      const auto block =
          MultiplyBlock<kColumns>(weights, {head.value.data + column, head.value.stride}, keys);
      for (int64_t row = 0; row < rows; ++row) {
#pragma omp simd
        for (int64_t i = 0; i < kColumns; ++i)
          head.output[first + row][column + i] = block[row][i] * factors[row];
      }
    }
  }
}

[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma")]] void AttendWithAvx512(
    const AttentionHead& head, float* scratch) {
  AttendOneHead<kWidestBlock>(head, scratch);
}

[[gnu::target("avx2,fma")]] void AttendWithAvx2(const AttentionHead& head, float* scratch) {
  AttendOneHead<kWidestBlock / 2>(head, scratch);
}

bool IsShortAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  const auto is_usual = [](const at::Tensor& tensor) {
    return IsDenseFloat(tensor) && tensor.dim() == 4 && tensor.numel() > 0 && tensor.stride(3) == 1;
  };
  return is_usual(query) && is_usual(key) && is_usual(value) && key.sizes() == value.sizes() &&
         query.sizes().slice(0, 2) == key.sizes().slice(0, 2) && query.size(3) == key.size(3) &&
         key.size(3) % kWidestBlock == 0 && key.size(2) <= kMaxKeys;
}

template <typename Element>
Rows<Element> RowsOfHead(const at::Tensor& tensor, int64_t batch, int64_t head) {
  auto* const data = static_cast<Element*>(const_cast<void*>(tensor.const_data_ptr()));
  return {data + (batch * tensor.stride(0)) + (head * tensor.stride(1)), tensor.stride(2)};
}

}  // namespace

at::Tensor Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool has_groups) {
  const auto plain = [&] {
    return at::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale,
                                            has_groups);
  };
  if (dropout != 0 || !CpuHas(dnnl::cpu_isa::avx2) || !IsShortAttention(query, key, value))
    return plain();
  const int64_t heads = query.size(1);
  const int64_t width = query.size(3);
  const std::array sizes = {query.size(0), heads, query.size(2), key.size(2)};
  at::Tensor by_score;
  if (mask) {
    const bool is_bool = mask->scalar_type() == at::kBool && mask->layout() == at::kStrided;
    // For other ranks LibTorch gives the output different strides, which a `view` may rely on.
    if (is_causal || !(is_bool || IsDenseFloat(*mask)) || (mask->dim() != 2 && mask->dim() != 4) ||
        !at::is_expandable_to(mask->sizes(), sizes))
      return plain();
    by_score = mask->expand(sizes);
    if (by_score.stride(3) != 1 && sizes[3] > 1) return plain();
  }
  at::Tensor output = at::empty_like(query);
  if (output.stride(3) != 1) return plain();
  const int64_t per_thread = (width + kBlockRows) * InWholeBlocks<kWidestBlock>(sizes[3]);
  const at::Tensor scratch = NewTensor({at::get_num_threads(), per_thread});
  auto* const memory = scratch.mutable_data_ptr<float>();
  const auto attend = CpuHas(dnnl::cpu_isa::avx512_core) ? AttendWithAvx512 : AttendWithAvx2;
  at::parallel_for(0, sizes[0] * heads, 1, [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const auto rows = [&](const at::Tensor& tensor) {
        return RowsOfHead<const float>(tensor, i / heads, i % heads);
      };
      AttentionHead head{.query = rows(query),
                         .key = rows(key),
                         .value = rows(value),
                         .output = RowsOfHead<float>(output, i / heads, i % heads),
                         .queries = sizes[2],
                         .keys = sizes[3],
                         .width = width,
                         .scale = static_cast<float>(scale.value_or(1 / std::sqrt(width))),
                         .is_causal = is_causal};
      if (mask && mask->is_floating_point()) head.added = rows(by_score);
      if (mask && !mask->is_floating_point())
        head.allowed = RowsOfHead<const uint8_t>(by_score, i / heads, i % heads);
      attend(head, memory + (at::get_thread_num() * per_thread));
    }
  });
  return output;
}

}  // namespace torchd
