#include "core/models/sentence_steps.h"

#include <array>
#include <cmath>
#include <utility>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/ones_like.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/models/catalog.h"
#include "core/models/parts.h"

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

// `weights` are 1 or 0 for each token, as [rows, tokens, 1]. `is_real` is false for padding.
at::Tensor PoolBy(const std::string& mode, const at::Tensor& tokens, const at::Tensor& weights,
                  const at::Tensor& is_real) {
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
  const at::Tensor rising = place - is_real.to(at::kByte).argmax(1).view({-1, 1, 1}) * weights;
  return (tokens * rising).sum(1) / total(rising);
}

}  // namespace

std::optional<SentenceSteps> SentenceSteps::From(const Options& config) {
  SentenceSteps result;
  for (const Options& step : config.Get<std::vector<Options>>(kSentenceModulesKey, {})) {
    const auto type = step.Get<std::string>("type");
    const auto is = [&](const char* name) {
      return type.starts_with("sentence_transformers.") && type.ends_with(name);
    };
    if (is(".Pooling") && result.modes_.empty()) {
      result.ReadModes(step.Get<Options>("config"));
    } else if ((is(".Normalize") || is(".Dense")) && !result.modes_.empty()) {
      const Options own = step.Get("config", step);
      for (const char* key : {"module_input_name", "module_output_name"}) {
        if (own.Get<std::string>(key, "sentence_embedding") != "sentence_embedding")
          RefuseOption(own, key);
      }
      result.steps_.push_back(is(".Dense") ? ReadDense(step) : Step());
    } else if (!is(".Transformer") || !result.modes_.empty()) {
      RefuseOption(step, "type");
    }
  }
  if (result.modes_.empty()) return std::nullopt;
  result.max_width_ = config.Size(kSentenceWidthKey, 1, INT64_MAX);
  return result;
}

SentenceSteps::Step SentenceSteps::ReadDense(const Options& step) {
  const auto dense = step.Get<Options>("config");
  const std::map<std::string, Activation> activations = {{"Identity", Activation::kNone},
                                                         {"Tanh", Activation::kTanh},
                                                         {"ReLU", Activation::kRelu},
                                                         {"GELU", Activation::kGelu},
                                                         {"SiLU", Activation::kSilu}};
  const auto type = dense.Get<std::string>("activation_function", "torch.nn.Tanh");
  const auto activation = activations.find(type.substr(type.rfind('.') + 1));
  if (!type.starts_with("torch.nn.") || activation == activations.end())
    RefuseOption(dense, "activation_function");
  Step result{.folder = step.Get<std::string>("path"),
              .name = step.Get<std::string>("name", ""),
              .outputs = dense.Size("out_features"),
              .has_bias = dense.Get("bias", true),
              .has_residual = dense.Get("use_residual", false),
              .activation = activation->second};
  if (result.folder.empty()) RefuseOption(step, "path");
  for (const std::string& key : dense.UnknownKeys()) {
    if (key != "in_features" && !key.starts_with("module_")) RefuseOption(dense, key);
  }
  return result;
}

bool SentenceSteps::has_weights() const {
  return std::ranges::any_of(steps_, [](const Step& step) { return !step.folder.empty(); });
}

std::map<std::string, std::string> SentenceSteps::Computation() const {
  std::string dense;
  for (const Step& step : steps_) {
    absl::StrAppend(&dense, dense.empty() ? "" : " + ",
                    step.folder.empty()
                        ? "Normalize"
                        : absl::StrCat(step.folder, " with activation ", step.activation,
                                       step.has_residual ? " and a residual" : ""));
  }
  const bool normalizes = std::ranges::count(steps_, "", &Step::folder) > 0;
  return {{"pooling_mode", absl::StrJoin(modes_, " and ")},
          {"include_prompt", includes_prompt_ ? "true" : "false"},
          {"the Normalize step", normalizes ? "present" : "absent"},
          {"the Dense steps", has_weights() ? dense : "none"},
          {"truncate_dim", max_width_ == INT64_MAX ? "none" : absl::StrCat(max_width_)}};
}

std::map<std::string, std::string> SentenceSteps::Aliases() const {
  std::map<std::string, std::string> aliases = {{"0.model.*", "*"}, {"0.auto_model.*", "*"}};
  for (const Step& step : steps_) {
    if (!step.name.empty()) aliases[step.name + ".*"] = step.folder + ".*";
  }
  return aliases;
}

int64_t SentenceSteps::AddLayers(Parts& parts, int64_t token_width) {
  int64_t width = token_width * std::ssize(modes_);
  const auto add = [&](const Step& step, const char* name, bool has_bias, Activation activation) {
    return &parts.AddLinear({{step.folder + name, step.outputs}}, width, has_bias, activation);
  };
  for (Step& step : steps_) {
    if (step.folder.empty()) continue;
    step.linear = add(step, ".linear", step.has_bias, step.activation);
    if (step.has_residual && width != step.outputs)
      step.residual = add(step, ".residual", false, Activation::kNone);
    width = step.outputs;
  }
  return std::min(width, max_width_);
}

void SentenceSteps::ReadModes(const Options& pooling) {
  includes_prompt_ = pooling.Get("include_prompt", true);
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

at::Tensor SentenceSteps::Run(const at::Tensor& tokens, const at::Tensor& is_real,
                              const at::Tensor& is_pooled) const {
  const at::Tensor weights = is_pooled.to(tokens.scalar_type()).unsqueeze(2);
  std::vector<at::Tensor> parts;
  parts.reserve(modes_.size());
  for (const std::string& mode : modes_) parts.push_back(PoolBy(mode, tokens, weights, is_real));
  at::Tensor joined = at::cat(parts, 1);
  for (const Step& step : steps_) {
    if (step.linear == nullptr) {
      joined = joined / joined.norm(2, {1}, /*keepdim=*/true).clamp_min(1e-12);
    } else if (step.has_residual) {
      joined =
          (*step.linear)(joined) + (step.residual != nullptr ? (*step.residual)(joined) : joined);
    } else {
      joined = (*step.linear)(joined);
    }
  }
  // Truncate after normalising, as encode() does.
  return joined.slice(1, 0, max_width_);
}

}  // namespace torchd
