// BERT's embeddings and layers. Internal to core/models.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torch/nn/modules/embedding.h"
#include "torch/nn/modules/linear.h"
#include "torch/nn/modules/normalization.h"

#include "core/module/eager/fused.h"
#include "core/module/eager/options.h"

namespace torchd {

// Has no dropout, because it only runs in eval mode.
class BertEncoder {
 public:
  struct Inputs {
    at::Tensor input_ids;
    std::optional<at::Tensor> attention_mask, token_type_ids, position_ids;
    RowLengths lengths;
  };

  // Registers its layers in `owner`, as `embeddings` and `encoder`.
  BertEncoder(const Options& config, torch::nn::Module& owner, FusedLayers& fused);

  int64_t width() const { return width_; }

  // The encoder's entries in BuiltIn::computation.
  std::map<std::string, std::string> Computation() const;

  // The last hidden state. Padding beyond `inputs.lengths` is skipped, and comes out as zeros.
  at::Tensor Encode(const Inputs& inputs);

 private:
  // A projection that is added to a residual and normalised.
  struct Output {
    const FusedLayer* dense;
    torch::nn::LayerNorm norm;
  };
  struct Layer {
    const FusedLayer* query_key_value;
    Output attended;
    const FusedLayer* intermediate;
    Output output;
  };

  static Activation FindActivation(const Options& config);
  torch::nn::LayerNorm AddNorm(torch::nn::Module& owner) const;
  Output AddOutput(torch::nn::Module& owner, int64_t inputs) const;
  Layer AddLayer(torch::nn::Module& owner, int64_t intermediate_size) const;
  at::Tensor Embed(const Inputs& inputs);
  at::Tensor Attend(const Layer& layer, const at::Tensor& projected,
                    const std::optional<at::Tensor>& mask) const;
  at::Tensor AttendByRow(const Layer& layer, const at::Tensor& projected,
                         const std::optional<at::Tensor>& mask, RowLengths lengths) const;

  FusedLayers& fused_;
  const int64_t width_;
  const int64_t heads_;
  const double epsilon_;
  const Activation activation_;
  torch::nn::Embedding words_ = nullptr, positions_ = nullptr, token_types_ = nullptr;
  torch::nn::LayerNorm norm_ = nullptr;
  std::vector<Layer> layers_;
};

}  // namespace torchd
