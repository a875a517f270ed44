#include "server/repository/follower.h"

#include <glob.h>

#include <algorithm>
#include <span>
#include <vector>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

#include "core/checkpoint/open.h"
#include "core/format/shards.h"
#include "core/format/text.h"
#include "server/repository/stamp.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// The last in natural order comes first. A relative pattern gives relative paths.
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

bool IsMarked(const fs::path& file, const std::string& marker) {
  const std::string name = absl::StrReplaceAll(marker, {{"*", file.filename().native()}});
  return marker.empty() || !StampOf(file.parent_path() / name).empty();
}

absl::Status CheckWhole(const absl::StatusOr<std::vector<NamedBytes>>& files) {
  ABSL_RETURN_IF_ERROR(files.status());
  return OpenCheckpoint(*files).status();
}

}  // namespace

Follower::Found Follower::Newest(const SourceConfig& source, bool settled) {
  const std::vector<std::string> matches = Matches(folder_, source.path);
  if (matches.empty() && std::exchange(reported_empty_, source.path) != source.path) {
    ABSL_LOG(INFO) << "nothing matches the source " << Quote(source.path) << " of "
                   << Quote(folder_.native()) << " yet";
  }
  std::map<std::string, Look> before = std::exchange(looks_, {});
  for (const std::string& match : matches) {
    const absl::StatusOr<fs::path> file = FindCheckpoint(folder_ / match);
    if (!file.ok() || !IsMarked(*file, source.marker)) continue;
    const absl::StatusOr<std::vector<NamedBytes>> files = OpenCheckpointFiles(*file);
    std::string stamp = StampOf(*file);
    for (const NamedBytes& part : files.value_or(std::vector<NamedBytes>()))
      absl::StrAppend(&stamp, ";", StampOf(file->parent_path() / part.name));
    const bool is_unchanged = before[match].stamp == stamp;
    Look& look = looks_[match] = is_unchanged ? before[match] : Look{stamp};
    if (settled && !is_unchanged) continue;
    if (!look.is_whole) {
      // A marker says that it is complete. If it is unreadable, that is the model's problem.
      const absl::Status whole = source.marker.empty() ? CheckWhole(files) : absl::OkStatus();
      look.is_whole = whole.ok();
      if (!whole.ok())
        ABSL_LOG(WARNING) << "passed over " << Quote(match) << " for now: " << whole.message();
    }
    if (*look.is_whole) return {match, *file, stamp};
  }
  return {};
}

}  // namespace torchd
