// How a model's images are resized, cropped and normalised.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/processing/assets.h"

namespace torchd {

struct ImageRecipe {
  using Size = std::array<int64_t, 2>;  // height and width
  // Pillow's numbers.
  enum class Filter : uint8_t { kNearest, kLanczos, kBilinear, kBicubic };

  // Whether the assets say how to prepare images, even in a way that torchd lacks.
  static bool IsIn(const Assets& assets);
  // From preprocessor_config.json, or else from timm's pretrained_cfg in config.json. May throw.
  static ImageRecipe From(const Assets& assets);

  // Turns what DecodeImage gives into an F32 tensor of 1 by channels by height by width. May throw.
  at::Tensor Apply(const at::Tensor& pixels) const;

  // At most one of these two is set. The shorter side keeps the image's proportions.
  std::optional<Size> size;
  int64_t shorter_side = 0;
  Filter filter = Filter::kBilinear;
  std::optional<Size> crop;
  // timm resizes with Pillow, and rounds a crop's offset where transformers rounds it down.
  bool is_timm = false;
  double scale = 1;
  bool is_grey = false;
  // Either one value, or one for each channel.
  std::vector<float> mean = {0};
  std::vector<float> deviation = {1};
};

}  // namespace torchd
