// Faster versions of LibTorch's operators for common inputs. They pass other inputs to LibTorch,
// and throw the same errors.
#pragma once

#include <optional>

#include "ATen/core/Tensor.h"

namespace torchd {

// Replaces at::max_pool2d, which wastes time computing the index of each maximum.
at::Tensor MaxPool(const at::Tensor& input, at::IntArrayRef size, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation = 1, bool ceil_mode = false);

// Replaces at::scaled_dot_product_attention, which is tuned for long sequences.
at::Tensor Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout = 0,
                     bool is_causal = false, std::optional<double> scale = std::nullopt,
                     bool has_groups = false);

}  // namespace torchd
