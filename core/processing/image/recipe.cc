#include "core/processing/image/recipe.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxSide = 4096;

// Each of transformers' image processors: the model types that use it, and its defaults where they
// differ from ViT's.
constexpr const char* kImageProcessors = R"({
  "ViT": {"types": ["vit", "vit_mae", "vit_msn", "swin", "swinv2", "swiftformer", "ijepa"],
          "size": 224, "default_to_square": true, "resample": 2, "do_resize": true,
          "do_rescale": true, "do_normalize": true, "image_mean": 0.5, "image_std": 0.5},
  "Beit": {"types": ["beit", "data2vec-vision"], "resample": 3, "crop_size": 224},
  "DeiT": {"types": ["deit"], "resample": 3, "size": 256, "do_center_crop": true, "crop_size": 224},
  "Siglip": {"types": ["siglip"], "resample": 3, "size": [224, 224], "default_to_square": false},
  "ConvNext": {"types": ["resnet", "regnet", "convnext", "convnextv2", "cvt"], "resample": 3,
               "size": 384, "default_to_square": false, "crop_pct": 0.875},
  "CLIP": {"types": ["clip", "clip_vision_model", "bit", "dinov2", "focalnet", "hiera"],
           "resample": 3, "default_to_square": false, "do_center_crop": true, "crop_size": 224,
           "image_mean": [0.48145466, 0.4578275, 0.40821073],
           "image_std": [0.26862954, 0.26130258, 0.27577711]},
  "MobileNetV2": {"types": ["mobilenet_v1", "mobilenet_v2"], "size": 256,
                  "default_to_square": false, "do_center_crop": true, "crop_size": 224}
})";

int64_t SideOf(double side) {
  if (std::isnan(side) || side < 1 || side > kMaxSide)
    Reject("a size must be from 1 to ", kMaxSide);
  return static_cast<int64_t>(side);
}

ImageRecipe::Size SizeOf(const Json& json) {
  if (json.is_number()) return {SideOf(json), SideOf(json)};
  if (json.is_array()) return {SideOf(json.at(0)), SideOf(json.at(1))};
  if (!json.contains("height") || !json.contains("width"))
    Reject("torchd cannot resize or crop to ", Printable(json.dump()));
  return {SideOf(json["height"]), SideOf(json["width"])};
}

std::vector<float> ByChannel(const Json& json) {
  std::vector<float> values =
      json.is_number() ? std::vector{json.get<float>()} : json.get<std::vector<float>>();
  if (values.size() != 1 && values.size() != 3)
    Reject("a mean or a standard deviation must have one value or three");
  return values;
}

// Returns the class's name, and fills in its defaults.
std::string AddProcessorDefaults(const Json& config, Json& settings) {
  const Json processors = Json::parse(kImageProcessors);
  const std::string declared = JsonOr(settings, "image_processor_type",
                                      JsonOr<std::string>(settings, "feature_extractor_type", ""));
  std::string_view stem = declared;
  for (const char* suffix : {"Fast", "Pil", "ImageProcessor", "FeatureExtractor"})
    stem = absl::StripSuffix(stem, suffix);
  std::string name(stem == "Bit" ? "CLIP" : stem == "MobileNetV1" ? "MobileNetV2" : stem);
  const Json& model_type = JsonAt(config, "model_type");
  for (const auto& [each, defaults] : processors.items()) {
    if (name.empty() && std::ranges::count(defaults["types"], model_type) > 0) name = each;
  }
  if (name.empty() && model_type.is_null()) name = "ViT";
  if (!processors.contains(name))
    Reject("torchd has no image processor ",
           name.empty() ? "for " + model_type.dump() : Quote(declared));
  Json all = processors["ViT"];
  all.update(processors[name]);
  all.update(settings);
  settings = std::move(all);
  return name;
}

void ReadResizing(const std::string& processor, const Json& settings, ImageRecipe& recipe) {
  const int resample = JsonOr(settings, "resample", 2);
  if (resample < 0 || resample > 3) Reject("torchd has no resample ", resample);
  recipe.filter = static_cast<ImageRecipe::Filter>(resample);
  const Json& size = settings["size"];
  if (size.is_number() && !JsonOr(settings, "default_to_square", true)) {
    recipe.shorter_side = SideOf(size);
  } else if (JsonAt(size, "shortest_edge").is_number() && JsonAt(size, "longest_edge").is_null()) {
    recipe.shorter_side = SideOf(size["shortest_edge"]);
  } else {
    recipe.size = SizeOf(size);
  }
  if (processor != "ConvNext") return;
  const int64_t side = SideOf(static_cast<double>(std::exchange(recipe.shorter_side, 0)));
  (side < 384 ? recipe.crop : recipe.size) = {side, side};
  if (side < 384)
    recipe.shorter_side = SideOf(static_cast<double>(side) / JsonOr(settings, "crop_pct", 0.875));
}

ImageRecipe FromTransformers(Json settings, const Json& config) {
  const std::string processor = AddProcessorDefaults(config, settings);
  const std::vector<std::string> known = {"do_resize",    "do_center_crop", "do_rescale",
                                          "do_normalize", "do_convert_rgb", "do_reduce_labels"};
  for (const auto& [key, value] : settings.items()) {
    if ((key.starts_with("do_") || key == "use_square_size") && value == true &&
        !MatchesAny(known, key))
      Reject("torchd has no step ", Quote(key));
  }
  const auto does = [&](const char* step) { return JsonOr(settings, step, false); };
  ImageRecipe recipe{.is_grey = JsonAt(config, "num_channels") == 1};
  if (does("do_resize")) ReadResizing(processor, settings, recipe);
  if (does("do_center_crop")) {
    const ImageRecipe::Size crop = SizeOf(JsonAt(settings, "crop_size"));
    if (recipe.crop.value_or(crop) != crop) Reject("torchd cannot crop twice");
    recipe.crop = crop;
  }
  if (does("do_rescale")) recipe.scale = JsonOr(settings, "rescale_factor", 1.0 / 255);
  if (does("do_normalize")) {
    recipe.mean = ByChannel(settings["image_mean"]);
    recipe.deviation = ByChannel(settings["image_std"]);
    recipe.is_grey |= settings["image_mean"].is_array() && recipe.mean.size() == 1;
  }
  return recipe;
}

// What timm's resolve_data_config() and create_transform() do for inference.
ImageRecipe FromTimm(const Json& settings) {
  using enum ImageRecipe::Filter;
  // Not "nearest", where Pillow would choose other pixels than ATen does.
  const std::map<std::string, ImageRecipe::Filter> filters = {
      {"lanczos", kLanczos}, {"bilinear", kBilinear}, {"bicubic", kBicubic}};
  const auto filter = JsonOr<std::string>(settings, "interpolation", "bicubic");
  if (!filters.contains(filter)) Reject("torchd has no interpolation ", Quote(filter));
  const auto [channels, height, width] = settings.at("input_size").get<std::array<double, 3>>();
  ImageRecipe recipe{.filter = filters.at(filter),
                     .crop = {{SideOf(height), SideOf(width)}},
                     .is_timm = true,
                     .scale = 1.0 / 255,
                     .is_grey = channels == 1,
                     .mean = ByChannel(JsonOr(settings, "mean", Json{0.485, 0.456, 0.406})),
                     .deviation = ByChannel(JsonOr(settings, "std", Json{0.229, 0.224, 0.225}))};
  const double share = JsonOr(settings, "crop_pct", 0.875);
  const auto mode = JsonOr<std::string>(settings, "crop_mode", "center");
  if (mode == "squash") {
    recipe.size = {SideOf(height / share), SideOf(width / share)};
  } else if (mode == "center" && height == width) {
    recipe.shorter_side = SideOf(height / share);
  } else {
    Reject("torchd has no crop_mode ", Quote(mode), " for ", width, " by ", height, " pixels");
  }
  return recipe;
}

}  // namespace

bool ImageRecipe::IsIn(const Assets& assets) {
  const auto mentions = [&](const char* name, std::string_view key) {
    return assets.Find(name) != nullptr && absl::StrContains(*assets.Find(name), key);
  };
  return assets.Find("preprocessor_config.json") != nullptr ||
         mentions("processor_config.json", "\"image_processor\"") ||
         mentions("config.json", "\"input_size\"");
}

ImageRecipe ImageRecipe::From(const Assets& assets) {
  const Json config = assets.Json("config.json");
  if (const Json whole = assets.Json("processor_config.json"); whole.contains("image_processor")) {
    return Within("processor_config.json",
                  [&] { return FromTransformers(whole["image_processor"], config); });
  }
  if (assets.Find("preprocessor_config.json") != nullptr) {
    const Json settings = assets.Json("preprocessor_config.json");
    return Within("preprocessor_config.json", [&] { return FromTransformers(settings, config); });
  }
  // Early folders of timm have the settings at the top level.
  return Within("config.json", [&] { return FromTimm(JsonOr(config, "pretrained_cfg", config)); });
}

}  // namespace torchd
