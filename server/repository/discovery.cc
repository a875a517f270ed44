#include "server/repository/discovery.h"

#include <algorithm>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"
#include "core/store/file_system.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// Close enough that its folder deserves an error rather than silence.
bool LooksLikeModelFile(const std::string& name) {
  return name == "torchd.yaml" || name == "model.onnx" || name == "config.pbtxt" || name == "1" ||
         name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".pt2") ||
         name.ends_with(".safetensors") || name == "pytorch_model.bin";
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
    if (root.filename() != "model.pt")
      return std::vector<ModelLocation>{{root.stem(), root, false}};
    root = Tidy(root.parent_path());
  }

  FileSystem files;
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> names, files.List(root));
  std::ranges::sort(names);
  std::vector<ModelLocation> itself = {{root.filename(), root}};
  if (std::ranges::count(names, "model.pt") > 0) return itself;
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
