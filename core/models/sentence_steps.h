// sentence-transformers' steps after the encoder.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"

#include "core/kernels/layer.h"
#include "core/module/eager/options.h"

namespace torchd {

// The key under which a config.json holds its folder's modules.json, each entry with its own
// config.json as "config".
inline constexpr const char* kSentenceModulesKey = "sentence_transformers_modules";
// The key that holds the `truncate_dim` of its config_sentence_transformers.json.
inline constexpr const char* kSentenceWidthKey = "sentence_transformers_truncate_dim";

class FusedLayer;
class Parts;

// Pooling, and then any Dense and Normalize steps. Its methods may throw.
class SentenceSteps {
 public:
  // Empty if the config has no pooling.
  static std::optional<SentenceSteps> From(const Options& config);

  bool has_weights() const;
  // If false, the mask for Run should leave out the tokens of a prompt.
  bool includes_prompt() const { return includes_prompt_; }
  // The steps' entries in BuiltIn::computation.
  std::map<std::string, std::string> Computation() const;
  // The names that SentenceTransformer.state_dict() has, as for Description::aliases.
  std::map<std::string, std::string> Aliases() const;

  // Adds each Dense step's layers under the name of its folder. Returns the embedding's width.
  int64_t AddLayers(Parts& parts, int64_t token_width);

  // `is_real` is false for padding, and `is_pooled` also for a prompt that is left out.
  // REQUIRES: AddLayers was called.
  at::Tensor Run(const at::Tensor& tokens, const at::Tensor& is_real,
                 const at::Tensor& is_pooled) const;

 private:
  // A Dense step, or a Normalize step if `folder` is empty.
  struct Step {
    std::string folder;
    std::string name;
    int64_t outputs = 0;
    bool has_bias = true;
    bool has_residual = false;
    Activation activation = Activation::kNone;
    const FusedLayer* linear = nullptr;
    const FusedLayer* residual = nullptr;  // null if the input is added as it is
  };

  void ReadModes(const Options& pooling);
  static Step ReadDense(const Options& step);

  std::vector<std::string> modes_;
  std::vector<Step> steps_;
  int64_t max_width_ = INT64_MAX;
  bool includes_prompt_ = true;
};

}  // namespace torchd
