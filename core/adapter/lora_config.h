// Reads the adapter_config.json that PEFT saves.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace re2 {
class RE2;
}

namespace torchd {

class LoraConfig {
 public:
  // Refuses any setting, known or not, that could change the adapter's answers and is not
  // supported.
  static absl::StatusOr<LoraConfig> Parse(std::string_view json);

  // `layer` is a path within the base model, such as "encoder.layer.0.output.dense".
  double RankOf(std::string_view layer) const { return rank_.At(layer); }
  double ScaleOf(std::string_view layer) const;
  // False if PEFT would leave the layer alone.
  bool Selects(std::string_view layer) const;

 private:
  // A number for each layer: that of the first pattern that matches it, or else the default.
  struct ByLayer {
    double At(std::string_view layer) const;

    double fallback = 8;
    std::vector<std::pair<std::shared_ptr<const re2::RE2>, double>> patterns;
  };

  // Each is null if the config says nothing that can be read.
  std::shared_ptr<const re2::RE2> targets_;
  std::shared_ptr<const re2::RE2> excluded_;
  std::shared_ptr<const re2::RE2> indexes_;
  ByLayer rank_;
  ByLayer alpha_;
  bool is_rank_stabilized_ = false;
};

}  // namespace torchd
