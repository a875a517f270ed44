// Faster forms of LibTorch's operators for their usual inputs. They leave any other to LibTorch,
// and throw as it does.
#pragma once

#include <optional>

#include "ATen/core/Tensor.h"

namespace torchd {

// As at::max_pool2d, which also works out where each maximum was.
at::Tensor MaxPool(const at::Tensor& input, at::IntArrayRef size, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation = 1, bool ceil_mode = false);

// As at::scaled_dot_product_attention, which is built for long sequences.
at::Tensor Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout = 0,
                     bool is_causal = false, std::optional<double> scale = std::nullopt,
                     bool has_groups = false);

}  // namespace torchd
