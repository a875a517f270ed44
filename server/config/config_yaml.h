// Reads a config in the form of torchd.yaml. core/config/fields.h has the keys.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/config/model_config.h"

namespace torchd {

// A parsed tree takes a hundred times the memory of its text.
inline constexpr uint64_t kMaxConfigTextSize = uint64_t{4} << 20U;

// Gives the contents of a file that the config names.
using FileReader = absl::FunctionRef<absl::StatusOr<std::string>(const std::string& name)>;

// Lays a torchd.yaml over `base`, and validates the result. Errors name the line.
absl::StatusOr<ModelConfig> ParseConfigYaml(const std::string& text, FileReader read_file,
                                            const ModelConfig& base = {});

// Lays the same keys, written as JSON, over `config`, which has yet to be validated. The JSON can
// name no files. A null leaves its key unset, but turns on a section such as `batching`.
absl::Status ReadConfigJson(std::string_view text, ModelConfig& config);

}  // namespace torchd
