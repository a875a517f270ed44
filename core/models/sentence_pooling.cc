#include "core/models/sentence_pooling.h"

#include <array>
#include <cmath>
#include <utility>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/ones_like.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/models/catalog.h"

namespace torchd {
namespace {

// Each pooling mode, and the flag that enables it in older folders. Results are joined in this
// order.
constexpr std::array<std::pair<const char*, const char*>, 6> kModes = {{
    {"cls", "pooling_mode_cls_token"},
    {"max", "pooling_mode_max_tokens"},
    {"mean", "pooling_mode_mean_tokens"},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {"weightedmean", "pooling_mode_weightedmean_tokens"},
    {"lasttoken", "pooling_mode_lasttoken"},
}};

// `weights` are 1 or 0 for each token, as [rows, tokens, 1].
at::Tensor PoolBy(const std::string& mode, const at::Tensor& tokens, const at::Tensor& weights) {
  const auto pick = [&](const at::Tensor& index) {
    return tokens.take_along_dim(index.unsqueeze(1), 1).squeeze(1);
  };
  const auto total = [](const at::Tensor& by_token) { return by_token.sum(1).clamp_min(1e-9); };
  if (mode == "cls") return pick(weights.argmax(1));
  if (mode == "max") return tokens.masked_fill(weights == 0, -INFINITY).amax(1);
  if (mode == "mean") return (tokens * weights).sum(1) / total(weights);
  if (mode == "mean_sqrt_len_tokens") return (tokens * weights).sum(1) / total(weights).sqrt();
  const at::Tensor place = at::ones_like(weights).cumsum(1) * weights;
  if (mode == "lasttoken") return pick(place.argmax(1)) * weights.amax(1);
  const at::Tensor rising = place - weights.argmax(1, /*keepdim=*/true) * weights;
  return (tokens * rising).sum(1) / total(rising);
}

}  // namespace

std::optional<SentencePooling> SentencePooling::From(const Options& config) {
  SentencePooling result;
  for (const Options& step : config.Get<std::vector<Options>>(kSentenceModulesKey, {})) {
    const auto type = step.Get<std::string>("type");
    const auto is = [&](const char* name) {
      return type.starts_with("sentence_transformers.") && type.ends_with(name);
    };
    if (is(".Pooling") && result.modes_.empty()) {
      result.ReadModes(step.Get<Options>("config"));
    } else if (is(".Normalize") && !result.modes_.empty()) {
      const Options normalize = step.Get("config", step);
      for (const char* key : {"module_input_name", "module_output_name"}) {
        if (normalize.Get<std::string>(key, "sentence_embedding") != "sentence_embedding")
          RefuseOption(normalize, key);
      }
      result.normalize_ = true;
    } else if (!is(".Transformer") || !result.modes_.empty()) {
      RefuseOption(step, "type");
    }
  }
  if (result.modes_.empty()) return std::nullopt;
  result.max_width_ = config.Size(kSentenceWidthKey, 1, INT64_MAX);
  return result;
}

std::map<std::string, std::string> SentencePooling::Computation() const {
  return {{"pooling_mode", absl::StrJoin(modes_, " and ")},
          {"the Normalize step", normalize_ ? "present" : "absent"},
          {"truncate_dim", max_width_ == INT64_MAX ? "none" : absl::StrCat(max_width_)}};
}

void SentencePooling::ReadModes(const Options& pooling) {
  // Excluding the prompt needs its length, which only the tokenizer's caller knows.
  if (!pooling.Get("include_prompt", true)) RefuseOption(pooling, "include_prompt");
  for (const auto& [mode, flag] : kModes) {
    if (pooling.Get(flag, false)) modes_.emplace_back(mode);
  }
  if (pooling.IsList("pooling_mode")) {
    modes_ = pooling.Get<std::vector<std::string>>("pooling_mode");
  } else if (pooling.Has("pooling_mode") || modes_.empty()) {
    modes_ = {pooling.Get<std::string>("pooling_mode", "mean")};
  }
  const auto is_known = [](const std::string& mode) {
    return std::ranges::any_of(kModes, [&](const auto& known) { return mode == known.first; });
  };
  if (modes_.empty() || !std::ranges::all_of(modes_, is_known))
    RefuseOption(pooling, "pooling_mode");
  for (const std::string& key : pooling.UnknownKeys()) {
    if (!key.ends_with("embedding_dimension")) RefuseOption(pooling, key);
  }
}

at::Tensor SentencePooling::Pool(const at::Tensor& tokens, const at::Tensor& mask) const {
  const at::Tensor weights = mask.to(tokens.scalar_type()).unsqueeze(2);
  std::vector<at::Tensor> parts;
  parts.reserve(modes_.size());
  for (const std::string& mode : modes_) parts.push_back(PoolBy(mode, tokens, weights));
  at::Tensor joined = at::cat(parts, 1);
  if (normalize_) joined = joined / joined.norm(2, {1}, /*keepdim=*/true).clamp_min(1e-12);
  // Truncate after normalising, as encode() does.
  return joined.slice(1, 0, max_width_);
}

}  // namespace torchd
