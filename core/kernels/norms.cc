#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ATen/ops/batch_norm.h"
#include "ATen/ops/group_norm.h"
#include "ATen/ops/layer_norm.h"

#include "core/kernels/cpu.h"
#include "core/kernels/map_rows.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

bool IsAbsentOrVector(const OptionalTensor& tensor, int64_t size) {
  return !tensor || !tensor->defined() ||
         (IsDenseFloat(*tensor) && tensor->sizes() == at::IntArrayRef(size) &&
          tensor->is_contiguous());
}

const float* FloatsIfAny(const OptionalTensor& tensor) {
  return tensor ? FloatsOf(*tensor) : nullptr;
}

bool HasFloatRows(const at::Tensor& input) {
  return IsDenseFloat(input) && input.dim() > 0 && input.numel() > 0;
}

at::Tensor NormalizeRows(const at::Tensor& input, const simd::Normalization& norm) {
  const auto normalize = Simd().normalize;
  return MapRows(input, [&](const float* from, float* to) { normalize(norm, from, to); });
}

at::Tensor NewChannelsLast(at::IntArrayRef like, int64_t channels) {
  std::vector<int64_t> sizes = like.slice(1).vec();
  sizes[0] = like[0];
  sizes.push_back(channels);
  return NewTensor(sizes).movedim(-1, 1);
}

// A scale and a shift for each channel, which take a mean and a variance to `bias` and `weight`.
class Affine {
 public:
  Affine(int64_t channels, const float* weight, const float* bias, const float* mean,
         const float* variance, double epsilon)
      : scale_(channels), shift_(channels) {
    for (int64_t i = 0; i < channels; ++i) {
      scale_[i] = (weight != nullptr ? weight[i] : 1) /
                  std::sqrt(variance[i] + static_cast<float>(epsilon));
      shift_[i] = (bias != nullptr ? bias[i] : 0) - (mean[i] * scale_[i]);
    }
  }

  // `from` has some of the channels, from `first_channel` on, and `to` has them all.
  void Apply(simd::Rows<const float> from, int64_t pixels, int64_t first_channel,
             Activation activation, float* to) const {
    const simd::Output all{to, nullptr, scale_.data(), shift_.data(), activation};
    const int64_t channels = std::ssize(scale_);
    InParallel(pixels, from.stride, kParallelGrain, [&](int64_t first, int64_t end) {
      Simd().finish({from[first], from.stride}, end - first, from.stride,
                    all.From(first * channels, first_channel), channels);
    });
  }

 private:
  std::vector<float> scale_;
  std::vector<float> shift_;
};

// Gives each channel the mean of its group.
void AverageGroups(std::vector<float>& by_channel, int64_t groups) {
  const int64_t size = std::ssize(by_channel) / groups;
  for (auto group = by_channel.begin(); group != by_channel.end(); group += size) {
    const double sum = std::accumulate(group, group + size, 0.0);
    std::fill_n(group, size, static_cast<float>(sum / static_cast<double>(size)));
  }
}

}  // namespace

at::Tensor LayerNorm(const at::Tensor& input, at::IntArrayRef shape, const OptionalTensor& weight,
                     const OptionalTensor& bias, double epsilon) {
  if (!HasFloatRows(input) || shape != input.sizes().slice(input.dim() - 1) ||
      !IsAbsentOrVector(weight, shape[0]) || !IsAbsentOrVector(bias, shape[0]))
    return at::layer_norm(input, shape, weight, bias, epsilon);
  return NormalizeRows(input, {FloatsIfAny(weight), FloatsIfAny(bias), shape[0],
                               static_cast<float>(epsilon), /*centers=*/true});
}

at::Tensor RmsNorm(const at::Tensor& input, const OptionalTensor& weight, double epsilon) {
  if (!HasFloatRows(input) || !input.is_contiguous() || !IsAbsentOrVector(weight, input.size(-1))) {
    const at::Tensor scaled = input.mul(input.pow(2).mean(-1, true).add(epsilon).rsqrt());
    return weight ? weight->mul(scaled) : scaled;
  }
  return NormalizeRows(input, {FloatsIfAny(weight), nullptr, input.size(-1),
                               static_cast<float>(epsilon), /*centers=*/false});
}

at::Tensor BatchNorm(at::TensorList parts, const OptionalTensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& mean, const OptionalTensor& variance, double epsilon,
                     Activation activation) {
  int64_t channels = 0;
  const auto is_usual = [&](const at::Tensor& part) {
    if (!IsChannelsLast(part) || (part.dim() != 2 && (part.dim() != 4 || part.is_contiguous())))
      return false;
    channels += part.size(1);
    return part.size(0) == parts[0].size(0) && part.sizes().slice(2) == parts[0].sizes().slice(2);
  };
  const auto has_channels = [&](const auto* tensor) { return IsAbsentOrVector(*tensor, channels); };
  if (parts.empty() || !std::ranges::all_of(parts, is_usual) || !mean || !variance ||
      !std::ranges::all_of(std::array{&weight, &bias, &mean, &variance}, has_channels)) {
    return Activate(at::batch_norm(parts.size() == 1 ? parts[0] : Cat(parts, 1), weight, bias, mean,
                                   variance, /*training=*/false, 0, epsilon, false),
                    activation);
  }
  const Affine affine(channels, FloatsIfAny(weight), FloatsIfAny(bias), FloatsOf(*mean),
                      FloatsOf(*variance), epsilon);
  at::Tensor output = NewChannelsLast(parts[0].sizes(), channels);
  for (int64_t first = 0; const at::Tensor& part : parts) {
    affine.Apply({FloatsOf(part), part.size(1)}, output.numel() / channels, first, activation,
                 output.mutable_data_ptr<float>());
    first += part.size(1);
  }
  return output;
}

at::Tensor GroupNorm(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                     const OptionalTensor& bias, double epsilon, Activation activation) {
  if (!IsChannelsLast(input) || input.is_contiguous() || groups < 1 ||
      input.size(1) % groups != 0 || !IsAbsentOrVector(weight, input.size(1)) ||
      !IsAbsentOrVector(bias, input.size(1)))
    return Activate(at::group_norm(input.contiguous(), groups, weight, bias, epsilon), activation);
  const int64_t channels = input.size(1);
  const int64_t size = input.numel() / input.size(0);
  at::Tensor output = NewChannelsLast(input.sizes(), channels);
  std::vector<float> mean(channels);
  std::vector<float> variance(channels);
  for (int64_t image = 0; image < input.size(0); ++image) {
    const simd::Rows<const float> pixels{FloatsOf(input) + (image * size), channels};
    Simd().average(pixels, size / channels, channels, nullptr, mean.data());
    AverageGroups(mean, groups);
    Simd().average(pixels, size / channels, channels, mean.data(), variance.data());
    AverageGroups(variance, groups);
    Affine(channels, FloatsIfAny(weight), FloatsIfAny(bias), mean.data(), variance.data(), epsilon)
        .Apply(pixels, size / channels, 0, activation,
               output.mutable_data_ptr<float>() + (image * size));
  }
  return output;
}

}  // namespace torchd
