#include <algorithm>
#include <cmath>

#include "ATen/ExpandUtils.h"
#include "ATen/ops/empty_like.h"
#include "ATen/ops/scaled_dot_product_attention.h"

#include "core/kernels/cpu.h"
#include "core/kernels/map_rows.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

// Each tensor is some leading dimensions, of which the last is the heads, by tokens by features.
struct Operands {
  // Whether the kernel can take them. Keys and values may have a fraction of the query's heads.
  bool AreUsual(bool has_groups) const {
    const int64_t rank = query.dim();
    const auto is_usual = [&](const at::Tensor& tensor) {
      return IsDenseFloat(tensor) && tensor.dim() == rank && tensor.numel() > 0 &&
             tensor.stride(-1) == 1;
    };
    return rank >= 3 && is_usual(query) && is_usual(key) && is_usual(value) &&
           key.sizes().slice(0, rank - 1) == value.sizes().slice(0, rank - 1) &&
           query.sizes().slice(0, rank - 3) == key.sizes().slice(0, rank - 3) &&
           query.size(-1) == key.size(-1) &&
           (has_groups ? query.size(-3) % key.size(-3) == 0 : query.size(-3) == key.size(-3));
  }

  // Returns false if the kernel cannot take the mask.
  bool TakeMask(const at::Tensor& given) {
    c10::DimVector sizes(query.sizes());
    sizes.back() = key.size(-2);
    const bool is_bool = given.scalar_type() == at::kBool && given.layout() == at::kStrided;
    if (!(is_bool || IsDenseFloat(given)) || given.dim() == 0 ||
        !at::is_expandable_to(given.sizes(), sizes))
      return false;
    mask = (given.stride(-1) == 1 ? given : given.contiguous()).expand(sizes);
    return mask.stride(-1) == 1 || sizes.back() == 1;
  }

  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  at::Tensor mask;
};

template <typename Element>
simd::Rows<Element> RowsOfHead(const at::Tensor& tensor, int64_t head) {
  auto* const data = static_cast<Element*>(const_cast<void*>(tensor.const_data_ptr()));
  return {data + OffsetOf(tensor, tensor.dim() - 2, head), tensor.stride(-2)};
}

// `options` has the settings that are the same for each head.
at::Tensor AttendAll(const Operands& operands, simd::AttentionHead options, Precision precision,
                     at::Tensor output) {
  const auto& [query, key, value, mask] = operands;
  const int64_t queries = query.size(-2);
  options.keys = key.size(-2);
  options.width = key.size(-1);
  options.value_width = value.size(-1);
  if ((precision == Precision::kBf16 || precision == Precision::kInt8) &&
      CpuSupports(Precision::kBf16))
    options.arithmetic = simd::Arithmetic::kBf16;
  const int64_t heads = query.numel() / queries / options.width;
  const int64_t group = query.size(-3) / key.size(-3);
  const simd::Kernels& kernels = Simd();
  const at::Tensor memory =
      NewTensor({at::get_num_threads(),
                 kernels.attention_scratch(options.keys, options.width, options.value_width)});
  const simd::Rows<float> scratch{memory.mutable_data_ptr<float>(), memory.size(1)};
  InParallel(heads * queries, options.keys * options.width, kProductGrain / 2,
             [&](int64_t first, int64_t end) {
               for (int64_t i = first / queries; i * queries < end; ++i) {
                 simd::AttentionHead head = options;
                 head.query = RowsOfHead<const float>(query, i);
                 head.key = RowsOfHead<const float>(key, i / group);
                 head.value = RowsOfHead<const float>(value, i / group);
                 head.output = RowsOfHead<float>(output, i);
                 if (mask.defined() && mask.is_floating_point())
                   head.added = RowsOfHead<const float>(mask, i);
                 if (mask.defined() && !mask.is_floating_point())
                   head.allowed = RowsOfHead<const uint8_t>(mask, i);
                 head.first_query = std::max<int64_t>(first - (i * queries), 0);
                 head.end_query = std::min(end - (i * queries), queries);
                 kernels.attend(head, scratch[at::get_thread_num()]);
               }
             });
  return output;
}

at::Tensor NewContiguousOutput(const Operands& operands) {
  c10::DimVector sizes(operands.query.sizes());
  sizes.back() = operands.value.size(-1);
  return NewTensor(sizes);
}

}  // namespace

at::Tensor SoftmaxWeights(const at::Tensor& scores, int64_t dimension,
                          std::optional<at::ScalarType> dtype) {
  if (!IsDenseFloat(scores) || scores.dim() == 0 || scores.numel() == 0 ||
      dtype.value_or(at::kFloat) != at::kFloat ||
      (dimension != -1 && dimension != scores.dim() - 1))
    return scores.softmax(dimension, dtype);
  return MapRows(scores, [&](const float* row, float* weights) {
    Simd().softmax(row, scores.size(-1), weights);
  });
}

at::Tensor Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool has_groups, Precision precision) {
  Operands operands{query, key, value};
  if (dropout == 0 && operands.AreUsual(has_groups) &&
      (!mask || (!is_causal && mask->dim() >= 2 && operands.TakeMask(*mask)))) {
    // LibTorch's fused kernel takes these. A `view` may rely on its keeping the query's strides.
    const bool follows = query.dim() <= 4 && query.size(-1) == value.size(-1) &&
                         (!mask || mask->dim() == 2 || mask->dim() == query.dim());
    at::Tensor output = follows ? at::empty_like(query) : NewContiguousOutput(operands);
    if (output.stride(-1) == 1) {
      return AttendAll(operands,
                       {.scale = static_cast<float>(scale.value_or(1 / std::sqrt(query.size(-1)))),
                        .if_all_masked = 0,
                        .is_causal = is_causal},
                       precision, std::move(output));
    }
  }
  return at::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale,
                                          has_groups);
}

at::Tensor ExplicitAttention(const at::Tensor& query, const at::Tensor& transposed_key,
                             const at::Tensor& value, const OptionalTensor& added, double scale,
                             Precision precision) {
  const at::Tensor key = transposed_key.dim() >= 2 ? transposed_key.mT() : transposed_key;
  Operands operands{query, key, value};
  if (operands.AreUsual(/*has_groups=*/false) &&
      (!added || (IsDenseFloat(*added) && operands.TakeMask(*added)))) {
    return AttendAll(operands, {.scale = static_cast<float>(scale), .if_all_masked = NAN},
                     precision, NewContiguousOutput(operands));
  }
  at::Tensor scores = MatMul(query, transposed_key);
  if (scale != 1) scores = scores.mul(scale);
  return MatMul(SoftmaxWeights(added ? scores.add(*added) : scores, -1), value);
}

}  // namespace torchd
