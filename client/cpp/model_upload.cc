#include "client/cpp/model_upload.h"

#include <algorithm>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/array_file.h"
#include "core/format/finished_file.h"
#include "core/format/model_layout.h"

namespace torchd::client {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxDepth = 4;

class Gatherer {
 public:
  Gatherer(fs::path folder, const PushOptions& options)
      : folder_(std::move(folder)), options_(options) {}

  bool Has(const std::string& name) const {
    std::error_code error;
    return fs::symlink_status(folder_ / name, error).type() != fs::file_type::not_found;
  }

  absl::Status Add(const std::string& name) {
    if (std::ranges::count(files, name, &NamedBytes::name) > 0) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(SharedBytes bytes, OpenToSend(folder_ / name, options_));
    files.push_back({name, std::move(bytes)});
    return absl::OkStatus();
  }

  // Adds the file `name` if there is one, and the files that its text mentions. Only the daemon
  // parses it, and says if one that it needs is missing.
  absl::Status AddWithMentioned(const std::string& name) {
    if (!Has(name)) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(Add(name));
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadFile(folder_ / name));
    std::error_code error;
    const auto options = fs::directory_options::follow_directory_symlink |
                         fs::directory_options::skip_permission_denied;
    for (fs::recursive_directory_iterator entry(folder_, options, error);
         !error && entry != end(entry); entry.increment(error)) {
      if (entry.depth() >= kMaxDepth) entry.disable_recursion_pending();
      const fs::path relative = entry->path().lexically_relative(folder_);
      if (IsArrayFileName(relative.native()) && absl::StrContains(text, relative.native())) {
        ABSL_RETURN_IF_ERROR(Add(relative));
      }
    }
    return absl::OkStatus();
  }

  std::vector<NamedBytes> files;

 private:
  const fs::path folder_;
  const PushOptions& options_;
};

}  // namespace

absl::StatusOr<SharedBytes> OpenToSend(const fs::path& path, const PushOptions& options) {
  ABSL_ASSIGN_OR_RETURN(SharedBytes file, OpenUnchangingFile(path));
  if (options.allow_sparse || !HasHoles(path)) return file;
  return absl::FailedPreconditionError(absl::StrCat(
      "part of ", Quote(path.native()),
      " has not been written; if it is sparse on purpose, push it with --allow-sparse"));
}

absl::StatusOr<std::vector<NamedBytes>> OpenModelFiles(const fs::path& path,
                                                       const PushOptions& options) {
  std::error_code error;
  const bool is_folder = fs::is_directory(path, error);
  if (!is_folder) {
    ABSL_ASSIGN_OR_RETURN(SharedBytes module, OpenToSend(path, options));
    // As for the daemon, a module under one of the usual names stands for its folder.
    if (std::ranges::count(kModuleFiles, path.filename()) == 0)
      return std::vector<NamedBytes>{
          {path.extension() == ".pt2" ? "model.pt2" : "model.pt", std::move(module)}};
  }
  const fs::path folder = is_folder ? path : fs::absolute(path, error).parent_path();
  Gatherer gatherer(folder, options);
  for (const std::string name : kModuleFiles) {
    if (gatherer.Has(name)) {
      ABSL_RETURN_IF_ERROR(gatherer.Add(name));
    }
  }
  if (gatherer.files.empty()) {
    return absl::NotFoundError(
        absl::StrCat("there is no model.pt, model.pt2 or config.json in ", Quote(path.native())));
  }
  ABSL_RETURN_IF_ERROR(
      gatherer.AddWithMentioned(gatherer.Has("torchd.yaml") ? "torchd.yaml" : "torchd.yml"));
  ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, ReadDescribingFiles(folder));
  for (const auto& [name, text] : describing) ABSL_RETURN_IF_ERROR(gatherer.Add(name));
  ABSL_ASSIGN_OR_RETURN(const std::string name, CheckpointNameIn(folder));
  if (!name.empty()) {
    const auto add = [&](const std::string& part) -> absl::StatusOr<SharedBytes> {
      ABSL_RETURN_IF_ERROR(gatherer.Add(part));
      return OpenFile(folder / part);
    };
    ABSL_RETURN_IF_ERROR(OpenWithShards(name, add).status());
  }
  return std::move(gatherer.files);
}

}  // namespace torchd::client
