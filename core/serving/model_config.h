// How a model is served. docs/configuration.md gives each field's meaning.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "core/checkpoint/fit.h"
#include "core/format/array.h"
#include "core/tensor/kind.h"

namespace torchd {

struct InputConfig {
  std::string rename;
  std::optional<DType> dtype;
  std::optional<Shape> shape;
  std::string kind;
};

struct OutputConfig {
  std::string rename;
  std::string kind;
};

struct BatchingConfig {
  int64_t max_size = 0;  // in rows; below 2, nothing is batched
  absl::Duration max_wait = absl::ZeroDuration();
};

struct ModelConfig {
  std::string method = "forward";
  std::map<std::string, InputConfig> inputs;  // by the module's own names
  std::map<std::string, OutputConfig> outputs;
  std::vector<PlainValues> samples;  // as a client would send them
  BatchingConfig batching;
  int64_t max_queue = 1024;
  int64_t max_streams = 256;
  int64_t keep_warm = 1;
  FitOptions checkpoint;
  std::string device = "cpu";
  KindParents kinds;
};

// Checks what can be checked without the module.
absl::Status Validate(const ModelConfig& config);

// The stored form. It spells out every default, so a later release's cannot change it.
std::string ToJson(const ModelConfig& config);
absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json);

}  // namespace torchd
