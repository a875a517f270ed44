#include "core/models/resnet_variant.h"

#include <map>
#include <string>

#include "re2/re2.h"

namespace torchd {

std::optional<ResNetVariant> ParseResNetName(std::string_view name) {
  static const LazyRE2 pattern = {
      R"((wide_|se|eca)?resne(x?)t(aa|blur|rs)?(\d+)([cdst]?)(_2|_gn|_(\d\d?)x(\d\d?)d)?)"};
  const std::map<int, std::array<int, 4>> depths = {
      {10, {1, 1, 1, 1}},    {14, {1, 1, 1, 1}},    {18, {2, 2, 2, 2}},    {26, {2, 2, 2, 2}},
      {34, {3, 4, 6, 3}},    {50, {3, 4, 6, 3}},    {101, {3, 4, 23, 3}},  {152, {3, 8, 36, 3}},
      {200, {3, 24, 36, 3}}, {269, {3, 30, 48, 8}}, {270, {4, 29, 53, 4}}, {350, {4, 36, 72, 4}},
      {420, {4, 44, 87, 4}}};
  std::string prefix, grouped, family, stem, suffix;
  std::optional<int64_t> groups, group_width;
  int depth = 0;
  if (!RE2::FullMatch(name, *pattern, &prefix, &grouped, &family, &depth, &stem, &suffix, &groups,
                      &group_width) ||
      !depths.contains(depth) || (prefix == "wide_") != (suffix == "_2") ||
      grouped.empty() == groups.has_value()) {
    return std::nullopt;
  }

  ResNetVariant variant{.blocks = depths.at(depth),
                        .bottleneck = depth != 10 && depth != 18 && depth != 34,
                        .group_norm = suffix == "_gn"};
  variant.groups = groups.value_or(1);
  variant.group_width = group_width.value_or(prefix == "wide_" ? 128 : 64);
  if (family == "rs") {
    stem = "d";
    prefix = "se";
    variant.squeeze = 4;
    variant.convolves_for_stem_pool = true;
  }
  if (stem == "c" || stem == "d") variant.deep_stem = {32, 32, 64};
  if (stem == "t") variant.deep_stem = {24, 32, 64};
  if (stem == "s") variant.deep_stem = {64, 64, 128};
  variant.pools_shortcut = stem == "d" || stem == "t";
  if (prefix == "se") variant.attention = ResNetVariant::Attention::kSqueezeExcite;
  if (prefix == "eca") variant.attention = ResNetVariant::Attention::kEfficientChannel;
  if (family == "aa") variant.anti_alias = ResNetVariant::AntiAlias::kAverage;
  if (family == "blur") variant.anti_alias = ResNetVariant::AntiAlias::kBlur;
  return variant;
}

}  // namespace torchd
