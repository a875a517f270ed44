// The structure that the name of a timm ResNet implies. Internal to core/models.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace torchd {

struct ResNetVariant {
  enum class Attention : uint8_t { kNone, kSqueezeExcite, kEfficientChannel };
  enum class AntiAlias : uint8_t { kNone, kAverage, kBlur };

  std::array<int, 4> blocks{};  // in each stage
  bool bottleneck = true;
  int64_t groups = 1;
  int64_t group_width = 64;
  std::optional<std::array<int64_t, 3>> deep_stem;  // three 3 x 3 convolutions, of these widths
  bool pools_shortcut = false;
  bool convolves_for_stem_pool = false;
  bool group_norm = false;
  Attention attention = Attention::kNone;
  int64_t squeeze = 16;  // by how much squeeze-and-excitation narrows
  AntiAlias anti_alias = AntiAlias::kNone;
};

// "resnet50d", "seresnext101_32x8d". Empty for any other architecture.
std::optional<ResNetVariant> ParseResNetName(std::string_view name);

}  // namespace torchd
