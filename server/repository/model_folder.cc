#include "server/repository/model_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/sha256.h"
#include "core/format/text.h"
#include "server/repository/config_yaml.h"
#include "server/repository/sentence_modules.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

std::string StampOf(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return absl::StrCat(status.st_dev, " ", status.st_ino, " ", status.st_size, " ",
                      status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec, " ",
                      status.st_ctim.tv_sec, ".", status.st_ctim.tv_nsec);
}

}  // namespace

ModelFolder::ModelFolder(ModelLocation location) : location_(std::move(location)) {
  // Stamps that no file has, so that a new folder is due as soon as it has settled.
  for (const char* name :
       {"model.pt", "model.pt2", "config.json", "model.safetensors", "torchd.yaml"}) {
    read_[location_.is_folder ? location_.path / name : location_.path] = "unread";
  }
}

absl::StatusOr<ModelSource> ModelFolder::Read() {
  read_.clear();
  const fs::path& path = location_.path;
  ModelSource source;
  ABSL_RETURN_IF_ERROR(ReadModule(source));
  if (location_.is_folder) {
    if (Has(path / "model.safetensors")) {
      ABSL_ASSIGN_OR_RETURN(source.checkpoint, Open(path / "model.safetensors"));
    } else {
      // Serving the module's own weights beside these would be silently wrong.
      for (const char* other : {"model.safetensors.index.json", "pytorch_model.bin"}) {
        if (!Has(path / other)) continue;
        return absl::InvalidArgumentError(absl::StrCat("cannot read weights from ", other,
                                                       "; save them as one model.safetensors"));
      }
    }
    ABSL_RETURN_IF_ERROR(ReadConfig(source));
  }
  if (Restamp() != read_)
    return absl::UnavailableError("its files changed while they were being read");
  return source;
}

bool ModelFolder::Poll() {
  const Stamps before = std::exchange(polled_, Restamp());
  return polled_ != read_ && polled_ == before;
}

bool ModelFolder::Has(const fs::path& path) {
  read_.emplace(path, StampOf(path));
  std::error_code error;
  return fs::symlink_status(path, error).type() != fs::file_type::not_found;
}

absl::StatusOr<SourceFile> ModelFolder::Open(const fs::path& path) {
  read_.emplace(path, StampOf(path));
  SourceFile file{.name = path.filename()};
  ABSL_ASSIGN_OR_RETURN(file.bytes, OpenFile(path));
  ABSL_ASSIGN_OR_RETURN(file.sha256, Sha256Of(*file.bytes));
  return file;
}

absl::Status ModelFolder::ReadModule(ModelSource& source) {
  fs::path file = location_.path;
  if (location_.is_folder) {
    // A config.json beside either of the other two is what it was exported from.
    const auto* name =
        std::ranges::find_if(kModuleFiles, [&](const char* known) { return Has(file / known); });
    if (name == kModuleFiles.end()) return ExplainMissingModule();
    if (Has(file / "model.pt") && Has(file / "model.pt2"))
      return absl::InvalidArgumentError("it has both model.pt and model.pt2; keep one");
    file /= *name;
  }
  ABSL_ASSIGN_OR_RETURN(source.module, Open(file));
  source.module_kind = file.extension() == ".pt2"         ? kAotInductor
                       : file.filename() == "config.json" ? kEager
                                                          : kTorchScript;
  if (source.module_kind != kEager || !Has(location_.path / "modules.json"))
    return absl::OkStatus();

  const auto read = [&](const std::string& name) -> absl::StatusOr<std::string> {
    if (!Has(location_.path / name)) return "";
    return ReadFile(location_.path / name);
  };
  ABSL_ASSIGN_OR_RETURN(std::string merged, MergeSentenceModules(read));
  source.module.sha256 = Sha256Of(merged);
  source.module.bytes = StringSource(std::move(merged));
  return absl::OkStatus();
}

absl::Status ModelFolder::ReadConfig(ModelSource& source) {
  const char* name = Has(location_.path / "torchd.yaml") ? "torchd.yaml" : "torchd.yml";
  if (!Has(location_.path / name)) return absl::OkStatus();
  Sha256 digest;
  const auto read = [&](const std::string& file_name) -> absl::StatusOr<std::string> {
    ABSL_ASSIGN_OR_RETURN(const SourceFile file, Open(location_.path / file_name));
    digest.Update(file.sha256);
    return ReadAll(*file.bytes);
  };
  ABSL_ASSIGN_OR_RETURN(const std::string text, read(name));
  absl::StatusOr<ModelConfig> config = ParseConfigYaml(text, read);
  if (!config.ok())
    return absl::InvalidArgumentError(absl::StrCat(name, ": ", config.status().message()));
  source.config = *std::move(config);
  source.config_digest = digest.Finish();
  return absl::OkStatus();
}

absl::Status ModelFolder::ExplainMissingModule() const {
  return absl::FailedPreconditionError(absl::StrCat(
      "there is no model.pt, model.pt2 or config.json in ", Quote(location_.path.native()),
      "; each model needs a folder of its own with one of them, such as the model.pt that ",
      "torch.jit.trace(model.eval(), example).save(path) writes"));
}

ModelFolder::Stamps ModelFolder::Restamp() const {
  Stamps stamps = read_;
  for (auto& [path, stamp] : stamps) stamp = StampOf(path);
  return stamps;
}

}  // namespace torchd
