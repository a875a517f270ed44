// A transformer's layers. Internal to core/models.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/models/parts.h"
#include "core/models/transformer/spec.h"
#include "core/module/padding.h"

namespace torchd {

// Layer norm or RMS norm over the last dimension. One that was made by default does nothing.
class Norm {
 public:
  Norm() = default;
  Norm(Parts& parts, const std::string& path, int64_t width, const NormSpec& spec);

  at::Tensor operator()(const at::Tensor& x, bool is_optimized = false) const;

 private:
  NormSpec spec_;
  at::Tensor weight_, bias_;
};

// Has no dropout, because it only runs in eval mode. Its methods may throw.
class Stack {
 public:
  struct Inputs {
    at::Tensor embedded;   // rows by tokens by width
    at::Tensor mask;       // true for the tokens that can be looked at; undefined if all can
    at::Tensor positions;  // for rotary layers; one row may stand for all
    RowLengths lengths;
    bool needs_only_first_token = false;  // of each row; the result may then have no others
  };

  Stack(Parts& parts, const std::string& prefix, StackSpec spec);

  // The last hidden state. Tokens beyond `inputs.lengths` are skipped, and come out as zeros.
  at::Tensor Run(const Inputs& inputs) const;

 private:
  // The end of attention or of the MLP, and the norm that goes before or after it.
  struct Branch {
    const FusedLayer* output;
    at::Tensor scale;
    Norm norm;
  };
  struct Layer {
    const FusedLayer* query_key_value;
    Norm query_norm, key_norm;
    Branch attention;
    const FusedLayer* mlp_input;
    Branch mlp;
  };
  class Pass;

  Layer AddLayer(Parts& parts, const std::string& prefix, const StackSpec::Layer& own) const;

  const StackSpec spec_;
  Norm input_norm_, output_norm_;
  std::vector<Layer> layers_;
  at::Tensor relative_bias_;
};

}  // namespace torchd
