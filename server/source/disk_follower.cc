#include "server/source/disk_follower.h"

#include <glob.h>

#include <algorithm>
#include <span>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/open.h"
#include "core/format/assets.h"
#include "core/format/finished_file.h"
#include "core/format/shards.h"
#include "core/models/folder_description.h"
#include "server/folder/stamp.h"
#include "server/source/progress.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// The pattern's matches, in reverse natural order. A relative pattern gives relative paths.
std::vector<std::string> Matches(const fs::path& folder, const std::string& pattern) {
  const std::string base = pattern.starts_with('/') ? "" : folder.native() + "/";
  const std::string escaped =
      absl::StrReplaceAll(base, {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}});
  glob_t found{};
  std::vector<std::string> matches;
  if (glob((escaped + pattern).c_str(), GLOB_NOSORT, nullptr, &found) == 0) {
    for (const char* path : std::span(found.gl_pathv, found.gl_pathc))
      matches.push_back(std::string(path).substr(base.size()));
  }
  globfree(&found);
  std::ranges::sort(matches, NaturalLess);
  std::ranges::reverse(matches);
  return matches;
}

absl::Status CheckWhole(const fs::path& file,
                        const absl::StatusOr<std::vector<NamedBytes>>& files) {
  ABSL_RETURN_IF_ERROR(files.status());
  for (const NamedBytes& part : *files) {
    if (HasHoles(file.parent_path() / part.name)) {
      return Unavailable(
          "part of ", Quote(part.name),
          " has not been written; if it is sparse on purpose, write a marker after it");
    }
  }
  return OpenCheckpoint(*files).status();
}

absl::Time WrittenAt(const fs::path& path) {
  return LocalDisk().Modified(path).value_or(absl::InfinitePast());
}

absl::Time CheckpointWrittenAt(const fs::path& path) {
  return WrittenAt(FindCheckpoint(path).value_or(fs::path()));
}

bool MayHoldCheckpoints(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return IsNamedLikeCheckpoint(path.filename());
  return std::ranges::any_of(LocalDisk().NamesIn(path), IsNamedLikeCheckpoint) ||
         !WeightsNameIn(path).value_or("").empty();
}

}  // namespace

// A folder without wildcards stands for the checkpoints inside it, as in a trainer's output folder.
// Weights directly in the folder count as the final ones, unless a checkpoint is newer.
void DiskFollower::FindMatches(std::string pattern) {
  strays_.clear();
  std::error_code error;
  const auto is_folder = [&](const std::string& name) {
    return fs::is_directory(folder_ / name, error);
  };
  if (pattern.find_first_of("*?[") != std::string::npos || !is_folder(pattern)) {
    matches_ = Matches(folder_, pattern);
    return;
  }
  const std::string own = WeightsNameIn(folder_ / pattern).value_or("");
  matches_.clear();
  for (std::string& match : Matches(folder_, absl::StrCat(absl::StripSuffix(pattern, "/"), "/*"))) {
    if (MayHoldCheckpoints(folder_ / match) && (own.empty() || is_folder(match)))
      (IsNamedLikeStep(match) ? matches_ : strays_).push_back(std::move(match));
  }
  // As for a push, a folder stands for the only checkpoint file in it.
  const bool has_lone_file = matches_.empty() && strays_.size() == 1 && !is_folder(strays_[0]);
  if (has_lone_file) strays_.clear();
  if (own.empty() && !has_lone_file) return;
  const bool is_final = matches_.empty() || WrittenAt(folder_ / pattern / own) >=
                                                CheckpointWrittenAt(folder_ / matches_[0]);
  matches_.insert(is_final ? matches_.begin() : matches_.end(), std::move(pattern));
}

// Fills in `found`'s stamp, and whether it is marked.
DiskFollower::Look DiskFollower::LookAt(const fs::path& file, const std::string& marker,
                                        Look before, bool settled, Found& found) const {
  const fs::path folder = file.parent_path();
  const absl::StatusOr<std::vector<NamedBytes>> files = OpenCheckpointFiles(file);
  std::vector<NamedBytes> parts = files.value_or(std::vector<NamedBytes>{{file.filename()}});
  std::vector<std::string> adapter = AdapterNamesIn(found.folder);
  if (found.folder != folder_ / found.match && !StandsForFolder(file.filename().native()))
    adapter.clear();
  found.has_adapter = !adapter.empty();
  for (const auto& names : {StepWeightsIn(found.folder), adapter}) {
    for (const std::string& name : names)
      parts.push_back({(found.folder / name).lexically_relative(folder)});
  }
  const fs::path mark = folder / absl::StrReplaceAll(marker, {{"*", file.filename().native()}});
  found.is_marked = !marker.empty();
  for (const NamedBytes& part : parts) {
    absl::StrAppend(&found.stamp, StampOf(folder / part.name), ";");
    found.is_marked &= ChangedAt(mark) >= ChangedAt(folder / part.name);
  }
  for (const char* name : kDescribingFiles)
    absl::StrAppend(&found.stamp, StampOf(found.folder / name), ";");
  const std::vector<std::string> assets = AssetNames(
      {}, [&](const std::string& name) { return !StampOf(found.folder / name).empty(); });
  for (const std::string& name : assets) {
    absl::StrAppend(&found.stamp, StampOf(found.folder / name), ";");
    parts.push_back({(found.folder / name).lexically_relative(folder)});
  }
  if (!marker.empty()) found.stamp += StampOf(mark);
  const bool is_unchanged = before.stamp == found.stamp;
  if (is_unchanged && before.is_whole) return before;
  Look look{found.stamp};
  if (settled && !is_unchanged) return look;
  if (!marker.empty() && StampOf(mark).empty())
    look.problem = "it has no " + Quote(mark.filename().native());
  for (const NamedBytes& part : parts) {
    if (IsOpenForWriting(folder / part.name))
      look.problem = Quote(part.name) + " is open for writing";
  }
  if (AwaitsItsSteps([&](const char* name) { return !StampOf(found.folder / name).empty(); }))
    look.problem = "it has no 'modules.json'";
  if (!found.has_adapter && IsAdapterFile(file.filename().native()))
    look.problem = "it has no " + Quote(kAdapterConfig);
  if (!look.problem.empty()) return look;
  const absl::StatusOr<DescribingFiles> describing = ReadDescribingFiles(found.folder);
  absl::Status whole = describing.ok() ? DescriptionOf(*describing).status() : describing.status();
  // A marker vouches that the checkpoint is complete. If it is unreadable, loading will report
  // that.
  if (whole.ok() && !found.is_marked) whole = CheckWhole(file, files);
  return {found.stamp, whole.ok(), std::string(whole.message())};
}

DiskFollower::Found DiskFollower::Newest(const SourceConfig& source, bool settled) {
  FindMatches(source.path);
  if (matches_.empty() && std::exchange(reported_empty_, source.path) != source.path) {
    ABSL_LOG(INFO) << "nothing matches the source " << Quote(source.path) << " of "
                   << Quote(folder_.native()) << " yet";
  }
  std::map<std::string, Look> before = std::exchange(looks_, {});
  for (const std::string& match : matches_) {
    const absl::StatusOr<fs::path> file = FindCheckpoint(folder_ / match);
    if (!file.ok()) {
      if (MayHoldCheckpoints(folder_ / match)) looks_[match].problem = file.status().message();
      continue;
    }
    std::error_code error;
    Found found{match, *file,
                fs::is_directory(folder_ / match, error) ? folder_ / match : file->parent_path()};
    looks_[match] = LookAt(*file, source.marker, before[match], settled, found);
    if (looks_[match].is_whole == true) return found;
  }
  return {};
}

std::vector<std::string> DiskFollower::PassedOver(const Found& found, const Followed& last) const {
  const bool is_in_use = !found.match.empty() && Printable(found.match) == last.path;
  const absl::Time in_use = is_in_use           ? WrittenAt(found.file)
                            : last.path.empty() ? absl::InfinitePast()
                                                : TimeIn(last.time);
  std::vector<std::string> passed;
  for (const std::string& match : matches_) {
    const auto look = looks_.find(match);
    const bool is_behind = !last.path.empty() && IsEarlier(Printable(match), last.path);
    if (!is_behind && look != looks_.end() && !look->second.problem.empty())
      passed.push_back(absl::StrCat(Quote(match), " for now: ", look->second.problem));
    if (is_behind && WrittenAt(folder_ / match) > in_use &&
        CheckpointWrittenAt(folder_ / match) > in_use)
      passed.push_back(NewerButEarlier(match, last));
  }
  for (const std::string& stray : strays_) {
    if (CheckpointWrittenAt(folder_ / stray) > in_use) passed.push_back(NotAStep(stray));
  }
  return passed;
}

}  // namespace torchd
