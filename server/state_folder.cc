#include "server/state_folder.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <set>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

#include "core/format/sha256.h"
#include "core/format/text.h"
#include "core/store/file_system.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// Has an empty file for each name that the folder has served, called by the name's digest.
constexpr const char* kPathsFolder = "paths";

// The shell's idea of the working folder keeps the links that led there.
std::string AsGiven(const fs::path& path) {
  const std::unique_ptr<char, void (*)(void*)> here(get_current_dir_name(), std::free);
  const fs::path whole = here != nullptr ? here.get() / path : path;
  return std::string(absl::StripSuffix(whole.lexically_normal().native(), "/"));
}

std::string Resolved(const fs::path& path) {
  std::error_code error;
  return fs::canonical(path, error);
}

std::set<std::string> KeysOf(const std::vector<fs::path>& paths) {
  std::set<std::string> keys;
  for (const fs::path& path : paths)
    keys.insert({Sha256Of(AsGiven(path)), Sha256Of(Resolved(path))});
  return keys;
}

// What a folder that is made for these paths is called.
std::string FolderNameFor(const std::vector<fs::path>& paths) {
  std::set<std::string> resolved;
  for (const fs::path& path : paths) resolved.insert(Resolved(path));
  return absl::StrCat(fs::path(*resolved.begin()).stem().native().substr(0, 100), "-",
                      Sha256Of(absl::StrJoin(resolved, std::string(1, '\0'))).substr(0, 12));
}

// For each selection of the first few paths.
std::set<std::string> FolderNamesForSome(const std::vector<fs::path>& paths) {
  const size_t count = std::min<size_t>(paths.size(), 8);
  std::set<std::string> names;
  for (size_t chosen = 1; chosen < size_t{1} << count; ++chosen) {
    std::vector<fs::path> some;
    for (size_t i = 0; i < count; ++i) {
      if (((chosen >> i) & 1U) != 0) some.push_back(paths[i]);
    }
    names.insert(FolderNameFor(some));
  }
  return names;
}

}  // namespace

absl::StatusOr<fs::path> DefaultStateFolder(const std::vector<fs::path>& paths) {
  const char* state_home = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  const bool has_state_home = state_home != nullptr && state_home[0] == '/';
  if (!has_state_home && (home == nullptr || home[0] != '/')) {
    return absl::FailedPreconditionError(
        "neither XDG_STATE_HOME nor HOME is set; give --state-dir");
  }
  const fs::path root =
      (has_state_home ? fs::path(state_home) : fs::path(home) / ".local/state") / "torchd";
  const std::set<std::string> keys = KeysOf(paths);
  const std::set<std::string> earlier_names = FolderNamesForSome(paths);
  std::vector<std::string> remembering;
  std::vector<std::string> named;  // format 1 remembered no paths
  for (const std::string& name : FileSystem().List(root).value_or(std::vector<std::string>())) {
    std::error_code error;
    const auto remembers = [&](const std::string& key) {
      return fs::exists(root / name / kPathsFolder / key, error);
    };

    if (std::ranges::any_of(keys, remembers)) remembering.push_back(root / name);
    if (earlier_names.contains(name)) named.push_back(root / name);
  }
  fs::path own = root / FolderNameFor(paths);
  if (std::error_code error; remembering.empty() && (named.empty() || fs::exists(own, error)))
    return own;
  std::vector<std::string>& found = remembering.empty() ? named : remembering;
  if (found.size() == 1) return found[0];
  std::ranges::sort(found);
  return absl::FailedPreconditionError(
      absl::StrCat("these paths have been served from several state folders: ", QuoteList(found),
                   "; choose one with --state-dir"));
}

absl::Status RememberPaths(const fs::path& folder, const std::vector<fs::path>& paths) {
  FileSystem files;
  ABSL_RETURN_IF_ERROR(files.CreateFolders(folder / kPathsFolder));
  for (const std::string& key : KeysOf(paths)) {
    ABSL_RETURN_IF_ERROR(
        files.OpenForWriting(folder / kPathsFolder / key, FileSystem::Mode::kAppend).status());
  }
  ABSL_RETURN_IF_ERROR(files.SyncFolder(folder / kPathsFolder));
  return files.SyncFolder(folder);
}

}  // namespace torchd
