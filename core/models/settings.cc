#include "core/models/settings.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/models/catalog.h"

namespace torchd {

ModelSettings::ModelSettings(Options config, std::map<std::string, std::string>& noted,
                             std::string prefix)
    : config_(std::move(config)), noted_(noted), prefix_(std::move(prefix)) {
  config_.AllowUnknownKeys();
  for (const char* key : {"auto_map", "pruned_heads", "quantization_config"}) {
    if (config_.Has(key) && !config_.Get<Options>(key).Keys().empty()) RefuseOption(config_, key);
  }
}

ModelSettings ModelSettings::Under(const std::string& key, const std::string& noted_as) const {
  return {config_.Get(key, *Options::Parse("{}")), noted_, prefix_ + noted_as + "."};
}

Activation ModelSettings::ActivationAt(const std::string& key, const std::string& fallback) const {
  using enum Activation;
  using Named = std::pair<std::string_view, Activation>;
  constexpr auto kKnown = std::to_array<Named>({{"gelu", kGelu},
                                                {"gelu_python", kGelu},
                                                {"gelu_new", kGeluTanh},
                                                {"gelu_fast", kGeluTanh},
                                                {"gelu_pytorch_tanh", kGeluTanh},
                                                {"quick_gelu", kQuickGelu},
                                                {"relu", kRelu},
                                                {"silu", kSilu},
                                                {"swish", kSilu},
                                                {"tanh", kTanh},
                                                {"linear", kNone}});
  const auto* found = std::ranges::find(kKnown, config_.Get(key, fallback), &Named::first);
  if (found == kKnown.end()) RefuseOption(config_, key);
  Note(key, std::ranges::find(kKnown, found->second, &Named::second)->first);
  return found->second;
}

int64_t ModelSettings::LabelCount() const {
  if (config_.Has("id2label") && !config_.Has("num_labels"))
    return std::ssize(config_.Get<Options>("id2label").Keys());
  return config_.Size("num_labels", 0, 2);
}

}  // namespace torchd
