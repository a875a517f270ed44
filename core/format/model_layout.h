// The files that Python's libraries read from a model's folder, besides its weights.
#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

// A PEFT adapter is this file, and the first of kAdapterWeights that exists.
inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr std::array kAdapterWeights = {"adapter_model.safetensors", "adapter_model.bin"};

inline bool IsAdapterFile(std::string_view name) {
  return name == kAdapterConfig || std::ranges::count(kAdapterWeights, name) > 0;
}

// The names of a folder's adapter files, with the weights last; none if it has no kAdapterConfig.
// If the weights are missing, gives their usual name, so that opening them says so.
std::vector<std::string> AdapterNames(absl::FunctionRef<bool(const std::string& name)> has);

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

// The subfolders that a sentence-transformers model has weights in. Each ends in '/'.
struct SentenceFolders {
  std::string encoder;  // empty if the encoder is in the model's own folder
  std::vector<std::string> with_weights;
};

// From the text of a modules.json. Passes over whatever is malformed.
SentenceFolders SentenceFoldersIn(std::string_view modules);

// The weights' file for each step after the encoder. If one is missing, gives its usual name, so
// that opening it says so.
std::vector<std::string> StepWeightNames(std::string_view modules,
                                         absl::FunctionRef<bool(const std::string& name)> has);

// The file that a config.json names as `transformers_weights`; empty if it names none.
absl::StatusOr<std::string> WeightsNamedIn(std::string_view config);

// For an adapter's tensor in a checkpoint. `evidence` is its name.
absl::Status AdapterRefusal(std::string_view evidence);

}  // namespace torchd
