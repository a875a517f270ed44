// The files that Python's libraries read from a model's folder, besides its weights.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

inline constexpr const char* kAdapterConfig = "adapter_config.json";

// The files that say how the weights are to be run. In addition, each step of a
// sentence-transformers model has a subfolder with a config.json.
inline constexpr std::array kDescribingFiles = {"config.json",
                                                "modules.json",
                                                "sentence_bert_config.json",
                                                "sentence_roberta_config.json",
                                                "sentence_distilbert_config.json",
                                                "sentence_camembert_config.json",
                                                "sentence_albert_config.json",
                                                "sentence_xlm-roberta_config.json",
                                                "sentence_xlnet_config.json",
                                                "config_sentence_transformers.json",
                                                kAdapterConfig};

inline constexpr uint64_t kMaxDescribingFileSize = uint64_t{16} << 20U;

// Contents, by name within the folder.
using DescribingFiles = std::map<std::string, std::string>;

// Reads the describing files that a folder has. `open` takes a name within the folder, and gives
// null for a file that is absent.
absl::StatusOr<DescribingFiles> ReadDescribingFiles(
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> open);

// Empty if the path is not a folder.
absl::StatusOr<DescribingFiles> ReadDescribingFiles(const std::filesystem::path& folder);

// The file that a config.json names as `transformers_weights`; empty if it names none.
absl::StatusOr<std::string> WeightsNamedIn(std::string_view config);

// `evidence` is the file or the tensor that shows an adapter.
absl::Status AdapterRefusal(std::string_view evidence);

}  // namespace torchd
