#include "core/format/model_layout.h"

#include "absl/strings/str_cat.h"

#include "core/base/json.h"
#include "core/base/text.h"
#include "core/format/byte_source.h"

namespace torchd {

absl::StatusOr<DescribingFiles> ReadDescribingFiles(const std::filesystem::path& folder) {
  return ReadDescribingFiles([&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    std::error_code error;
    if (!std::filesystem::is_regular_file(folder / name, error)) return SharedBytes();
    return OpenFile(folder / name);
  });
}

absl::StatusOr<DescribingFiles> ReadDescribingFiles(
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> open) {
  DescribingFiles files;
  const auto add = [&](const std::string& name) -> absl::Status {
    if (files.contains(name)) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const SharedBytes file, open(name));
    if (file == nullptr) return absl::OkStatus();
    if (file->size() > kMaxDescribingFileSize) {
      return InvalidArgument(Quote(name), " is larger than the limit of ",
                             HumanBytes(kMaxDescribingFileSize), " for such a file");
    }
    ABSL_ASSIGN_OR_RETURN(files[name], ReadAll(*file));
    return absl::OkStatus();
  };
  for (const char* name : kDescribingFiles) ABSL_RETURN_IF_ERROR(add(name));
  if (!files.contains("modules.json")) return files;
  const std::string encoder = SentenceFoldersIn(files["modules.json"]).encoder;
  for (const std::string name : kDescribingFiles) {
    if (!encoder.empty() && name.starts_with("sentence_")) {
      ABSL_RETURN_IF_ERROR(add(encoder + name));
    }
  }
  // A malformed modules.json is passed over here; DescriptionOf reports it.
  for (const nlohmann::json& step : ParseJson(files["modules.json"]).value_or(nlohmann::json())) {
    if (!step.contains("path") || !step["path"].is_string()) continue;
    const std::string name = std::filesystem::path(step["path"].get<std::string>()) / "config.json";
    if (CheckRelativeName(name).ok()) {
      ABSL_RETURN_IF_ERROR(add(name));
    }
  }
  return files;
}

SentenceFolders SentenceFoldersIn(std::string_view modules) {
  SentenceFolders folders;
  for (const nlohmann::json& step : ParseJson(modules).value_or(nlohmann::json())) {
    if (!step.contains("path") || !step["path"].is_string() || !step.contains("type")) continue;
    const std::string folder =
        (std::filesystem::path(step["path"].get<std::string>()) / "").lexically_normal();
    if (folder.empty() || folder == "." || !CheckRelativeName(folder + "config.json").ok())
      continue;
    if (step["type"].dump().ends_with(".Transformer\"")) folders.encoder = folder;
    if (step["type"].dump().ends_with(".Dense\"")) folders.with_weights.push_back(folder);
  }
  return folders;
}

std::vector<std::string> StepWeightNames(std::string_view modules,
                                         absl::FunctionRef<bool(const std::string& name)> has) {
  std::vector<std::string> names;
  for (const std::string& folder : SentenceFoldersIn(modules).with_weights) {
    const bool is_pickled = !has(folder + "model.safetensors") && has(folder + "pytorch_model.bin");
    names.push_back(folder + (is_pickled ? "pytorch_model.bin" : "model.safetensors"));
  }
  return names;
}

absl::StatusOr<std::string> WeightsNamedIn(std::string_view config) {
  constexpr const char* kKey = "transformers_weights";
  const nlohmann::json json = ParsePythonJson(config).value_or(nlohmann::json());
  if (!json.contains(kKey) || !json[kKey].is_string()) return "";
  const auto name = json[kKey].get<std::string>();
  ABSL_RETURN_IF_ERROR(Annotate(CheckRelativeName(name), absl::StrCat("config.json: ", kKey)));
  return std::filesystem::path(name).lexically_normal();
}

std::vector<std::string> AdapterNames(absl::FunctionRef<bool(const std::string& name)> has) {
  if (!has(kAdapterConfig)) return {};
  const auto* weights = std::ranges::find_if(kAdapterWeights, has);
  return {kAdapterConfig, weights != kAdapterWeights.end() ? *weights : kAdapterWeights[0]};
}

absl::Status AdapterRefusal(std::string_view evidence) {
  return InvalidArgument(
      evidence,
      " belongs to an adapter; give the folder that peft's save_pretrained() wrote, with its "
      "adapter_config.json, or else the result of merge_and_unload()");
}

}  // namespace torchd
