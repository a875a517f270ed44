// How a model is served. docs/reference/configuration.md gives each field's meaning, and fields.h
// its key.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/checkpoint/fit.h"
#include "core/format/array.h"
#include "core/kernels/precision.h"
#include "core/module/padding.h"
#include "core/store/records.h"
#include "core/tensor/kind.h"

namespace torchd {

struct InputConfig {
  std::string rename;
  std::optional<DType> dtype;
  std::optional<Shape> shape;
  std::string kind;
  std::optional<Pad> pad;
};

struct OutputConfig {
  std::string rename;
  std::string kind;
  std::vector<int64_t> trim;
};

inline constexpr int64_t kDefaultBatchSize = 8;
// For a built-in text model, whose batches are bounded by their tokens.
inline constexpr int64_t kDefaultTextBatchSize = 64;

struct BatchingConfig {
  int64_t max_size = 0;  // in rows; below 2, nothing is batched
  absl::Duration max_wait = absl::ZeroDuration();
  int64_t max_tokens = 512;
};

// An output passes where |output - expected| <= tolerance + relative_tolerance * |expected|.
struct Gate {
  std::string name;
  std::string method;   // empty for the one that a request with these inputs gets
  PlainValues inputs;   // as a client would send them
  PlainValues outputs;  // as a client should receive them
  double tolerance = 1e-4;
  double relative_tolerance = 0;
};

// What a precision below F32 must keep. See Accuracy.
struct AccuracyConfig {
  double min_cosine = 0.999;
  std::optional<double> min_top_classes;  // a share
};

// Which rules of the model's policy a config states. The other rules stay as they are.
struct StatedRules {
  bool gates = false;
  bool auto_rollback = false;
  bool source = false;
  bool max_versions = false;
  bool max_age = false;
  bool batching = false;  // not a rule, but its default depends on the module
};

struct DeclaredValue {
  std::string name;
  std::optional<DType> dtype;         // none for strings
  Shape shape;                        // with any batch dimension; -1 is any size
  std::optional<Shape> module_shape;  // if the module has the same elements in another shape
  bool optional = false;
  std::string format;               // an image's layout, for clients to read
  std::vector<std::string> labels;  // the names of an output's classes

  bool operator==(const DeclaredValue&) const = default;
};

// Inputs and outputs as config.pbtxt lists them. They replace those of the method's signature.
struct DeclaredValues {
  int64_t max_batch_size = 0;
  bool allows_timeouts = false;        // whether a request's `timeout` parameter counts
  int64_t default_priority_level = 0;  // 0 if a request's `priority` parameter does not count
  std::vector<DeclaredValue> inputs;
  std::vector<DeclaredValue> outputs;

  bool operator==(const DeclaredValues&) const = default;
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
  std::vector<Gate> gates;
  AutoRollbackConfig auto_rollback;
  Retention retention;
  SourceConfig source;
  int64_t max_request_size = 0;  // 0 is no limit
  DeclaredValues declared;
  bool optimize = true;
  Precision precision = Precision::kFp32;
  AccuracyConfig accuracy;
  int64_t max_workers = 0;                     // 0 is no limit
  int64_t max_run_memory = 0;                  // 0 is no limit
  std::optional<absl::Duration> max_run_time;  // overrides --max-run-time; zero is no limit
  bool allow_train_mode = false;
  bool allow_unchecked_inputs = false;

  // These two are not stored, so only a config that has just arrived has them.
  bool no_gates = false;  // says `gates: []` in a protobuf message, where empty is absent
  StatedRules stated;
};

// Copies the rules in `stated` from `config` to `policy`. `file` is where `config` is stored.
void AdoptRules(const ModelConfig& config, const StatedRules& stated, const StoredFile& file,
                Policy& policy);

inline constexpr std::string_view kRefusedKey = "torchd/refused-key";

// Checks what can be checked without the module. If one key is at fault, the error has that key's
// dotted path as its payload kRefusedKey.
absl::Status Validate(const ModelConfig& config);

}  // namespace torchd
