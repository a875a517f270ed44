#include "server/folder/model_files.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <utility>

#include "core/base/text.h"
#include "core/format/array_file.h"
#include "core/format/assets.h"
#include "core/format/file_kind.h"
#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/loading/module_kinds.h"
#include "core/models/folder_description.h"

namespace torchd {
namespace {

class UploadedFiles final : public ModelFiles {
 public:
  explicit UploadedFiles(const std::vector<ModelFile>& files) : files_(files) {}

  bool Has(const std::string& name) override { return Open(name).ok(); }

  absl::StatusOr<ModelFile> Open(const std::string& name) override {
    const std::string normal = std::filesystem::path(name).lexically_normal();
    const auto found = std::ranges::find(files_, normal, &ModelFile::name);
    if (found != files_.end()) return *found;
    return InvalidArgument(Quote(name), " is not in the upload");
  }

 private:
  const std::vector<ModelFile>& files_;
};

// Parsing takes about 30 times a JSON file's size in memory, and 100 times a YAML file's.
absl::Status CheckConfigSize(const std::string& name, const ModelFile& file) {
  const uint64_t limit = name.ends_with(".npy")                             ? uint64_t{256} << 20U
                         : name.ends_with(".json") || IsImageFileName(name) ? uint64_t{16} << 20U
                                                                            : kMaxConfigTextSize;
  if (file.bytes->size() <= limit) return absl::OkStatus();
  return InvalidArgument(Quote(name), " is larger than the limit of ", HumanBytes(limit),
                         " for such a file");
}

absl::StatusOr<DescribingFiles> DescribingFilesIn(ModelFiles& files) {
  return ReadDescribingFiles([&](const std::string& name) -> absl::StatusOr<SharedBytes> {
    if (!files.Has(name)) return SharedBytes();
    ABSL_ASSIGN_OR_RETURN(ModelFile file, files.Open(name));
    return std::move(file.bytes);
  });
}

// Empty if there is none that can be read.
std::string ModulesJsonIn(ModelFiles& files) {
  return DescribingFilesIn(files).value_or(DescribingFiles())["modules.json"];
}

absl::Status ReadModule(ModelFiles& files, const std::string& place, FolderContents& source) {
  // Beside a model.pt or model.pt2, a config.json only describes the model that was exported.
  const auto* name =
      std::ranges::find_if(kModuleFiles, [&](const char* known) { return files.Has(known); });
  if (name >= kModuleFiles.end() - 1 && files.Has(kAdapterConfig)) {
    return FailedPrecondition(
        place,
        " has an adapter but no base model; serve the base's folder, and push the adapter to it");
  }
  if (name == kModuleFiles.end()) {
    return FailedPrecondition(
        "there is no model.pt, model.pt2 or config.json in ", place,
        "; each model needs a folder of its own with one of them, such as the file that ",
        kHowToExport, " writes");
  }
  if (files.Has("model.pt") && files.Has("model.pt2"))
    return InvalidArgument("it has both model.pt and model.pt2; keep one");
  ABSL_ASSIGN_OR_RETURN(source.module, files.Open(*name));
  source.module_kind = std::string_view(*name).ends_with(".json")
                           ? kEager
                           : KindOfArchive(*name, source.module.bytes);
  ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, DescribingFilesIn(files));
  const absl::StatusOr<std::string> description = DescriptionOf(describing);
  source.checkpoint_description = description.value_or("");
  if (source.module_kind != kEager) {
    source.module_description = source.checkpoint_description;
    if (const absl::StatusOr<ModelFile> config = files.Open("config.json"); config.ok())
      source.module_is_newer = source.module.modified > config->modified;
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(description.status());
  if (description->empty() && describing.contains("modules.json"))
    return FailedPrecondition(place, " has a modules.json, but no config.json for its encoder");
  if (*description != describing.at(*name))
    source.module = {"config.json", Sha256Of(*description), StringSource(*description)};
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ConfigReader::operator()(const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const ModelFile file, files_.Open(name));
  digests_ += file.sha256;
  ABSL_RETURN_IF_ERROR(CheckConfigSize(name, file));
  return ReadAll(*file.bytes);
}

absl::Status ConfigReader::ReadYaml(const ModelConfig& base, FolderContents& source) {
  const char* name = files_.Has("torchd.yaml") ? "torchd.yaml" : "torchd.yml";
  std::string text;
  if (files_.Has(name)) {
    ABSL_ASSIGN_OR_RETURN(text, (*this)(name));
  }
  absl::StatusOr<ModelConfig> config = ParseConfigYaml(text, std::ref(*this), base);
  if (!config.ok()) return InvalidArgument(name, ": ", config.status().message());
  source.config = *std::move(config);
  source.config_digest = digests_.empty() ? "" : Sha256Of(digests_);
  return absl::OkStatus();
}

absl::Status ReadModuleAndConfig(ModelFiles& files, const std::string& place,
                                 FolderContents& source) {
  ABSL_RETURN_IF_ERROR(ReadModule(files, place, source));
  ABSL_RETURN_IF_ERROR(ReadAssets(files, source.assets));
  return ConfigReader(files).ReadYaml({}, source);
}

absl::StatusOr<std::vector<ModelFile>> ReadCheckpoint(ModelFiles& files, const std::string& name) {
  std::vector<ModelFile> checkpoint;
  const auto open = [&](const std::string& part) -> absl::StatusOr<SharedBytes> {
    ABSL_ASSIGN_OR_RETURN(checkpoint.emplace_back(), files.Open(part));
    return checkpoint.back().bytes;
  };
  ABSL_RETURN_IF_ERROR(OpenWithShards(name, open).status());
  return checkpoint;
}

absl::Status ReadStepWeights(ModelFiles& files, std::vector<ModelFile>& checkpoint) {
  for (const std::string& name : StepWeightNames(
           ModulesJsonIn(files), [&](const std::string& each) { return files.Has(each); })) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.emplace_back(), files.Open(name));
  }
  return absl::OkStatus();
}

absl::Status ReadAdapter(ModelFiles& files, std::vector<ModelFile>& checkpoint) {
  for (const std::string& name :
       AdapterNames([&](const std::string& each) { return files.Has(each); })) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.emplace_back(), files.Open(name));
  }
  return absl::OkStatus();
}

absl::Status ReadAssets(ModelFiles& files, std::vector<ModelFile>& assets) {
  ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, DescribingFilesIn(files));
  for (const std::string& name :
       AssetNames(describing, [&](const std::string& each) { return files.Has(each); })) {
    ABSL_ASSIGN_OR_RETURN(assets.emplace_back(), files.Open(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<FolderContents> ReadUploadedModel(const std::vector<ModelFile>& upload) {
  UploadedFiles files(upload);
  FolderContents source;
  ABSL_RETURN_IF_ERROR(ReadModuleAndConfig(files, "the upload", source));
  ABSL_RETURN_IF_ERROR(CheckSentConfig(source.config, /*may_name_bucket=*/true));
  source.follows = source.config.source;
  ABSL_ASSIGN_OR_RETURN(std::string name, WeightsNamedIn(source.checkpoint_description));
  const std::string encoder = SentenceFoldersIn(ModulesJsonIn(files)).encoder;
  for (const char* usual : kCheckpointNames) {
    if (name.empty() && files.Has(encoder + usual)) name = encoder + usual;
  }
  if (name.empty() && files.Has(kDistributedIndex)) name = kDistributedIndex;
  if (!name.empty()) {
    ABSL_ASSIGN_OR_RETURN(source.checkpoint, ReadCheckpoint(files, name));
    ABSL_RETURN_IF_ERROR(ReadStepWeights(files, source.checkpoint));
  }
  ABSL_RETURN_IF_ERROR(ReadAdapter(files, source.checkpoint));
  return source;
}

absl::Status CheckSentConfig(const ModelConfig& config, bool may_name_bucket) {
  if (config.source.is_in_bucket() && !may_name_bucket)
    return absl::PermissionDeniedError(
        "a `source` in a bucket needs the role admin for all models");
  if (config.source.path.empty() || config.source.is_in_bucket()) return Validate(config);
  return InvalidArgument(
      "`source` is followed only from the torchd.yaml of a model folder on the daemon's machine");
}

}  // namespace torchd
