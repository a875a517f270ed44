// Faster versions of LibTorch's operators, and of usual chains of them. Each passes the inputs that
// it is not faster for to LibTorch, and so throws the same errors. Results have LibTorch's strides.
#pragma once

#include <optional>

#include "ATen/core/Tensor.h"

#include "core/kernels/activation.h"
#include "core/kernels/precision.h"

namespace torchd {

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor Activate(const at::Tensor& input, Activation activation);

at::Tensor Contiguous(const at::Tensor& input);
// Copies only what has neither layout.
at::Tensor ContiguousOrChannelsLast(const at::Tensor& input);
at::Tensor Reshape(const at::Tensor& input, at::IntArrayRef shape);
at::Tensor Cat(at::TensorList parts, int64_t dimension);

// As at::upsample_bilinear2d, but the result may have other strides: it suits a reply.
at::Tensor UpsampleForReply(const at::Tensor& input, at::OptionalIntArrayRef size,
                            bool aligns_corners, std::optional<at::ArrayRef<double>> scales);

at::Tensor MaxPool(const at::Tensor& input, at::IntArrayRef size, at::IntArrayRef stride,
                   at::IntArrayRef padding, at::IntArrayRef dilation = 1, bool ceil_mode = false);
at::Tensor AdaptiveAveragePool(const at::Tensor& input, at::IntArrayRef size);
at::Tensor Mean(const at::Tensor& input, at::OptionalIntArrayRef dimensions, bool keeps_dimensions,
                std::optional<at::ScalarType> dtype);

at::Tensor LayerNorm(const at::Tensor& input, at::IntArrayRef shape, const OptionalTensor& weight,
                     const OptionalTensor& bias, double epsilon);
// input * rsqrt(mean(input^2) + epsilon) * weight, along the last dimension.
at::Tensor RmsNorm(const at::Tensor& input, const OptionalTensor& weight, double epsilon);

// Joins `parts` along their channels, and applies a batch norm in eval mode and the activation.
at::Tensor BatchNorm(at::TensorList parts, const OptionalTensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& mean, const OptionalTensor& variance, double epsilon,
                     Activation activation);
// Keeps a channels-last layout of any rank. LibTorch's kernel for that layout loses the variance of
// a nearly flat image, and is never used.
at::Tensor GroupNorm(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                     const OptionalTensor& bias, double epsilon, Activation activation);

at::Tensor MatMul(const at::Tensor& left, const at::Tensor& right);
// For a weight that is not packed.
at::Tensor Linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias);

// A softmax whose results below 1e-38 are zero, which suits weights for a sum.
at::Tensor SoftmaxWeights(const at::Tensor& scores, int64_t dimension,
                          std::optional<at::ScalarType> dtype = std::nullopt);

// Replaces at::scaled_dot_product_attention. kBf16 and kInt8 mean BF16, if the CPU has it.
at::Tensor Attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& mask, double dropout = 0, bool is_causal = false,
                     std::optional<double> scale = std::nullopt, bool has_groups = false,
                     Precision precision = Precision::kFp32);
// softmax(query @ transposed_key * scale + added, -1) @ value.
at::Tensor ExplicitAttention(const at::Tensor& query, const at::Tensor& transposed_key,
                             const at::Tensor& value, const OptionalTensor& added, double scale,
                             Precision precision = Precision::kFp32);

}  // namespace torchd
