// Which of a folder's files are assets: the data files that decide how text and images become a
// module's inputs, and how its outputs become answers.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/format/model_layout.h"

namespace torchd {

// torchd reads only some of these. The others are kept so that a pulled folder is whole.
inline constexpr std::array kTokenizerFiles = {"tokenizer.json",
                                               "tokenizer_config.json",
                                               "special_tokens_map.json",
                                               "added_tokens.json",
                                               "vocab.txt",
                                               "vocab.json",
                                               "merges.txt",
                                               "tokenizer.model",
                                               "spiece.model",
                                               "spm.model",
                                               "sentencepiece.bpe.model",
                                               "chat_template.jinja"};
inline constexpr std::array kImageFiles = {"preprocessor_config.json", "processor_config.json"};
// TorchServe's file of class names.
inline constexpr const char* kLabelsFile = "index_to_name.json";

inline constexpr uint64_t kMaxAssetSize = uint64_t{64} << 20U;

// The files of one group belong together, so a folder that has any of them replaces all of them.
// The groups are "tokenizer", "image", "config" (config.json), "labels" and "sentence" (the files
// of sentence-transformers). Empty for a file that is not an asset.
std::string_view AssetGroupOf(std::string_view name);

// Whether the asset is one of the files that ReadDescribingFiles reads.
inline bool IsDescribingAsset(std::string_view name) {
  return AssetGroupOf(name) == "config" || AssetGroupOf(name) == "sentence";
}

// The names of a folder's assets. `describing` are the folder's describing files, most of which are
// assets too.
std::vector<std::string> AssetNames(const DescribingFiles& describing,
                                    absl::FunctionRef<bool(const std::string& name)> has);

}  // namespace torchd
