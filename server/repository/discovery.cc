#include "server/repository/discovery.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/model_layout.h"
#include "core/format/shards.h"
#include "core/store/file_system.h"
#include "server/triton/folder.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

bool IsConfigName(const std::string& name) { return name == "torchd.yaml" || name == "torchd.yml"; }

// Whether the name suggests a model, so that a broken folder gets an error and is not ignored.
bool LooksLikeModelFile(const std::string& name) {
  return IsConfigName(name) || name == "model.onnx" || name == "config.pbtxt" ||
         VersionNumberIn(name) || name.ends_with(".pt") || name.ends_with(".pth") ||
         name.ends_with(".pt2") || name.ends_with(".safetensors") || name == "pytorch_model.bin" ||
         name == "config.json" || name == "modules.json";
}

// A model folder may have subfolders that are not models: 1_Pooling, onnx, a trainer's checkpoints.
bool IsModelFolder(const std::vector<std::string>& names) {
  const auto has = [&](const char* name) { return std::ranges::count(names, name) > 0; };
  return has("model.pt") || has("model.pt2") || has("config.pbtxt") ||
         (has("modules.json") && !has(kAdapterConfig)) ||
         (has("config.json") && (has("modules.json") || std::ranges::any_of(names, IsConfigName) ||
                                 std::ranges::any_of(kCheckpointNames, has)));
}

// Hugging Face's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
std::string NameOf(const fs::path& folder) {
  const std::string repository = folder.parent_path().parent_path().filename();
  const bool is_cached =
      folder.parent_path().filename() == "snapshots" && repository.starts_with("models--");
  return is_cached ? repository.substr(repository.rfind("--") + 2) : folder.filename().native();
}

// Links are not resolved: "current" stays "current", and is watched through.
fs::path Tidy(const fs::path& path) {
  std::error_code error;
  fs::path tidy = fs::absolute(path, error);
  while (tidy.has_relative_path() && (tidy.filename().empty() || tidy.filename() == "."))
    tidy = tidy.parent_path();
  return tidy.filename() == ".." ? fs::canonical(tidy, error) : tidy;
}

}  // namespace

absl::StatusOr<std::vector<ModelLocation>> FindModels(const fs::path& path) {
  fs::path root = Tidy(path);
  std::error_code error;
  const fs::file_status status = fs::status(root, error);
  if (error)
    return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot read ", Quote(path.native())));
  if (!fs::is_directory(status)) {
    if (root.extension() == ".mar") {
      return InvalidArgument(Quote(path.native()),
                             " is a TorchServe archive; `torchd --check` on it says ",
                             "what can be served from it, and how");
    }
    if (std::ranges::count(kModuleFiles, root.filename()) == 0 && root.filename() != "config.pbtxt")
      return std::vector<ModelLocation>{{root.stem(), root, false}};
    root = Tidy(root.parent_path());
  }

  FileSystem files;
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> names, files.List(root));
  std::ranges::sort(names);
  std::vector<ModelLocation> itself = {{NameOf(root), root}};
  if (IsModelFolder(names)) return itself;
  std::vector<ModelLocation> models;
  for (const std::string& name : names) {
    if (name.starts_with('.') || name == "lost+found" || !fs::is_directory(root / name, error))
      continue;
    const absl::StatusOr<std::vector<std::string>> inside = files.List(root / name);
    if (!inside.ok() || std::ranges::any_of(*inside, LooksLikeModelFile))
      models.push_back({name, root / name});
  }
  return models.empty() && std::ranges::any_of(names, LooksLikeModelFile) ? itself : models;
}

}  // namespace torchd
