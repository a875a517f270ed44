// Fits a PEFT LoRA adapter to a module. See docs/reference/adapters.md.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/adapter/lora_config.h"
#include "core/checkpoint/fit.h"
#include "core/checkpoint/state_spec.h"
#include "core/format/contents.h"

namespace torchd {

// Adds `scale * up * down` to a linear layer's weight.
struct LowRankUpdate {
  std::string weight;          // the module's name for it
  bool is_transposed = false;  // the module holds the weight as inputs by outputs
  StoredTensor down;           // rank by inputs, in any floating-point dtype
  StoredTensor up;             // outputs by rank
  double scale = 1;
};

// No tensor has been read yet.
struct Adapter {
  std::vector<LowRankUpdate> updates;
  std::vector<StoredTensor> replaced;  // whole tensors, with the module's names and dtypes
  std::vector<std::string> notes;      // describes each adjustment that was made
};

// `dict` is the adapter's weights file. Every tensor in it must have a use.
absl::StatusOr<Adapter> FitAdapter(const LoraConfig& config, const Contents& dict,
                                   const StateSpec& spec, const FitOptions& options);

// Reads the adapter's tensors, and refuses NaN and infinities.
absl::Status CheckFinite(const Adapter& adapter);

}  // namespace torchd
