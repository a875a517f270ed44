#include "server/state_folder.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <memory>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"
#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/store/file_system.h"
#include "server/folder/stamp.h"
#include "server/repository/discovery.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// Holds an empty file for each PATH that the state folder has served, named by the PATH's digest.
constexpr const char* kPathsFolder = "paths";

// Makes the path absolute from $PWD, which keeps the links that led to the working folder.
std::string AsGiven(const fs::path& path) {
  const std::unique_ptr<char, void (*)(void*)> here(get_current_dir_name(), std::free);
  const fs::path whole = here != nullptr ? here.get() / path : path;
  return std::string(absl::StripSuffix(whole.lexically_normal().native(), "/"));
}

std::set<std::string> KeysOf(const std::vector<fs::path>& paths) {
  std::set<std::string> keys;
  for (const fs::path& path : paths)
    keys.insert({Sha256Of(AsGiven(path)), Sha256Of(Resolved(path))});
  return keys;
}

// The other PATHs that would serve one of the same models.
std::vector<fs::path> Neighbours(const std::vector<fs::path>& paths) {
  std::vector<fs::path> neighbours;
  for (const fs::path& path : paths) {
    for (const ModelLocation& model :
         FindModels(AsGiven(path)).value_or(std::vector<ModelLocation>())) {
      neighbours.insert(neighbours.end(), {model.path, model.path.parent_path()});
      for (const char* module : kModuleFiles) neighbours.push_back(model.path / module);
    }
  }
  std::erase_if(neighbours, [](const fs::path& path) { return Resolved(path).empty(); });
  return neighbours;
}

// The name of a new state folder for these paths.
std::string FolderNameFor(const std::vector<fs::path>& paths) {
  std::set<std::string> resolved;
  for (const fs::path& path : paths) resolved.insert(Resolved(path));
  return absl::StrCat(fs::path(*resolved.begin()).stem().native().substr(0, 100), "-",
                      Sha256Of(absl::StrJoin(resolved, std::string(1, '\0'))).substr(0, 12));
}

// FolderNameFor each non-empty subset of the first eight paths.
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
  if (!has_state_home && (home == nullptr || home[0] != '/'))
    return FailedPrecondition("neither XDG_STATE_HOME nor HOME is set; give --state-dir");
  const fs::path root =
      (has_state_home ? fs::path(state_home) : fs::path(home) / ".local/state") / "torchd";
  const std::vector<std::string> names = LocalDisk().NamesIn(root);
  const auto that_served = [&](const std::vector<fs::path>& any_of) {
    const std::set<std::string> keys = KeysOf(any_of);
    std::vector<std::string> served;
    std::ranges::copy_if(names, std::back_inserter(served), [&](const std::string& name) {
      return std::ranges::any_of(LocalDisk().NamesIn(root / name / kPathsFolder),
                                 [&](const std::string& key) { return keys.contains(key); });
    });
    return served;
  };
  const std::string own = FolderNameFor(paths);
  std::vector<std::string> found = that_served(paths);
  // Format 1 remembered no paths, so only a folder's name says what it served.
  if (found.empty() && std::ranges::count(names, own) > 0) return root / own;
  if (found.empty()) {
    const std::set<std::string> earlier = FolderNamesForSome(paths);
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const std::string& name) { return earlier.contains(name); });
  }
  if (found.empty()) found = that_served(Neighbours(paths));
  if (found.empty()) return root / own;
  for (std::string& name : found) name = root / name;
  if (found.size() == 1) return found[0];
  std::ranges::sort(found);
  return FailedPrecondition("these paths have been served from several state folders: ",
                            QuoteList(found), "; choose one with --state-dir");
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
