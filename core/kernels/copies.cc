// Operators that only move values. LibTorch's move one value at a time if the layouts differ.
#include <algorithm>
#include <utility>

#include "ATen/InferSize.h"
#include "ATen/TensorUtils.h"
#include "ATen/WrapDimUtils.h"
#include "ATen/ops/cat.h"

#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

struct Dimension {
  int64_t size = 1, from_step = 0, to_step = 0;
};
using Dimensions = c10::SmallVector<Dimension, 6>;

// From the innermost in `to` outwards. Those that follow each other in both tensors become one.
Dimensions JoinedDimensions(const at::Tensor& from, const at::Tensor& to) {
  Dimensions all;
  for (int64_t i = 0; i < from.dim(); ++i) {
    if (from.size(i) > 1) all.push_back({from.size(i), from.stride(i), to.stride(i)});
  }
  std::ranges::sort(all, {}, &Dimension::to_step);
  Dimensions joined = {{.from_step = 1, .to_step = 1}};
  for (const Dimension& next : all) {
    Dimension& last = joined.back();
    if (next.to_step != last.size * last.to_step ||
        (last.size > 1 && next.from_step != last.size * last.from_step)) {
      joined.push_back(next);
    } else if (last.size > 1) {
      last.size *= next.size;
    } else {
      last = next;
    }
  }
  return joined;
}

// REQUIRES: both are F32, have the same sizes, and are not empty.
void Copy(const at::Tensor& from, const at::Tensor& to) {
  constexpr int64_t kSmallestMatrix = 64;
  constexpr int64_t kBlockRows = 64;
  constexpr int64_t kBlockColumns = 1024;
  Dimensions all = JoinedDimensions(from, to);
  if (all.size() == 1) all.emplace_back();
  // The copy is made of matrices: runs in `to` as their rows, and if possible runs in `from` too.
  if (auto* const dense = std::ranges::find(all.begin() + 1, all.end(), 1, &Dimension::from_step);
      dense != all.end() && all[0].from_step != 1)
    std::swap(all[1], *dense);
  const Dimension across = all[0];
  const Dimension down = all[1];
  if (across.size * down.size < kSmallestMatrix) {
    to.copy_(from);
    return;
  }
  const int64_t wide = at::divup(across.size, kBlockColumns);
  const int64_t high = at::divup(down.size, kBlockRows);
  const int64_t blocks = to.numel() / across.size / down.size * wide * high;
  const float* const source = FloatsOf(from);
  auto* const target = to.mutable_data_ptr<float>();
  InParallel(blocks, to.numel() / blocks, kParallelGrain, [&](int64_t first, int64_t end) {
    for (int64_t block = first; block < end; ++block) {
      const int64_t row = block % high * kBlockRows;
      const int64_t column = block / high % wide * kBlockColumns;
      int64_t read = (row * down.from_step) + (column * across.from_step);
      int64_t written = (row * down.to_step) + column;
      int64_t index = block / high / wide;
      for (size_t i = 2; i < all.size(); index /= all[i++].size) {
        read += index % all[i].size * all[i].from_step;
        written += index % all[i].size * all[i].to_step;
      }
      CopyMatrix(source + read, down.from_step, across.from_step,
                 std::min(kBlockRows, down.size - row),
                 std::min(kBlockColumns, across.size - column), {target + written, down.to_step});
    }
  });
}

bool CanCopy(const at::Tensor& tensor) {
  return IsDenseFloat(tensor) && tensor.numel() > 0 && !tensor.requires_grad();
}

}  // namespace

at::Tensor Contiguous(const at::Tensor& input) {
  if (!CanCopy(input) || input.is_contiguous() || !CpuSupports(Precision::kFp32))
    return input.contiguous();
  at::Tensor output = NewTensor(input.sizes());
  Copy(input, output);
  return output;
}

at::Tensor ContiguousOrChannelsLast(const at::Tensor& input) {
  if (input.dim() != 4 || !IsChannelsLast(input) || input.is_contiguous()) return Contiguous(input);
  // LibTorch judges a layout by all the strides, even those of dimensions of size 1.
  return input.as_strided(input.sizes(), c10::get_channels_last_strides_2d(input.sizes()));
}

at::Tensor Reshape(const at::Tensor& input, at::IntArrayRef shape) {
  if (!CanCopy(input) || input.is_contiguous()) return input.reshape(shape);
  const at::DimVector sizes = at::infer_size_dv(shape, input.numel());
  const bool is_view = at::detail::computeStride(input.sizes(), input.strides(), sizes).has_value();
  return (is_view ? input : Contiguous(input)).reshape(sizes);
}

at::Tensor Cat(at::TensorList parts, int64_t dimension) {
  const auto is_contiguous = [](const at::Tensor& part) { return part.is_contiguous(); };
  if (!std::ranges::all_of(parts, CanCopy) || std::ranges::all_of(parts, is_contiguous) ||
      dimension < -parts[0].dim() || dimension >= parts[0].dim())
    return at::cat(parts, dimension);
  dimension = at::maybe_wrap_dim(dimension, parts[0].dim());
  at::DimVector sizes(parts[0].sizes());
  at::MemoryFormat format = parts[0].suggest_memory_format();
  int64_t total = 0;
  for (const at::Tensor& part : parts) {
    if (part.dim() == parts[0].dim()) sizes[dimension] = part.size(dimension);
    if (!part.sizes().equals(sizes)) return at::cat(parts, dimension);
    if (part.suggest_memory_format() != format) format = at::MemoryFormat::Contiguous;
    total += part.size(dimension);
  }
  sizes[dimension] = total;
  at::Tensor output = NewTensor(sizes, at::kFloat, format);
  for (int64_t first = 0; const at::Tensor& part : parts) {
    Copy(part, output.as_strided(part.sizes(), output.strides(), first * output.stride(dimension)));
    first += part.size(dimension);
  }
  return output;
}

}  // namespace torchd
