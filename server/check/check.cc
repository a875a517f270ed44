#include "server/check/check.h"

#include <set>
#include <string>
#include <vector>

#include "core/base/text.h"
#include "core/format/shards.h"
#include "server/check/torchserve.h"
#include "server/check/trial_load.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// The path itself, or those in a TorchServe model store.
std::vector<fs::path> ArchivesAt(const fs::path& path) {
  if (IsTorchServeArchive(path)) return {path};
  std::vector<fs::path> archives;
  for (const std::string& name : LocalDisk().NamesIn(path)) {
    if (IsTorchServeArchive(path / name)) archives.push_back(path / name);
  }
  return archives;
}

bool Report(const std::string& name, const Verdict& verdict, std::ostream& out) {
  const bool passes = verdict.problem.empty() && !verdict.is_doubtful;
  out << Printable(name) << ": "
      << (passes                     ? "ok"
          : verdict.problem.empty()  ? "doubtful"
          : verdict.versions.empty() ? "blocked"
                                     : "partly blocked")
      << '\n';
  if (!verdict.problem.empty()) out << Indented(verdict.problem, 2);
  for (const std::string& version : verdict.versions) out << Indented(version, 2);
  for (const std::string& note : verdict.notes) out << Indented("note: " + note, 2);
  if (verdict.is_doubtful)
    out << "  if zeros are not valid input for the model, give it `samples` in a torchd.yaml\n";
  out.flush();
  return passes;
}

}  // namespace

absl::StatusOr<bool> Check(std::span<const fs::path> paths, std::ostream& out) {
  std::vector<fs::path> archives;
  std::vector<ModelLocation> models;
  for (const fs::path& path : paths) {
    const std::vector<fs::path> found = ArchivesAt(path);
    archives.insert(archives.end(), found.begin(), found.end());
    if (IsTorchServeArchive(path)) continue;
    ABSL_ASSIGN_OR_RETURN(const std::vector<ModelLocation> locations, FindModels(path));
    if (found.empty() && locations.empty())
      return NotFound("there are no models in ", Quote(path.native()), "; ", kWhatAModelIs);
    for (const ModelLocation& location : locations) {
      if (!IsTorchServeArchive(location.path)) models.push_back(location);
    }
  }

  size_t passed = 0;
  std::set<std::string> names;
  for (const ModelLocation& location : models) {
    ABSL_ASSIGN_OR_RETURN(Verdict verdict, TryModel(location));
    if (!names.insert(location.name).second && verdict.problem.empty())
      verdict = {.problem = "another model has the same name"};
    passed += Report(location.name, verdict, out) ? 1 : 0;
  }
  for (const fs::path& archive : archives) passed += CheckTorchServeArchive(archive, out) ? 1 : 0;
  const size_t count = models.size() + archives.size();
  if (count > 1) out << passed << " of " << count << " models can be served as they are\n";
  return passed == count;
}

}  // namespace torchd
