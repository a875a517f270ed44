#include "server/repository/hub_download.h"

#include <optional>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#include "core/base/text.h"
#include "core/format/byte_source.h"

namespace torchd {
namespace {

struct Download {
  std::string revision;
  absl::Time time;
};

// A record has three lines: the commit, the file's ETag, and the time in seconds.
std::optional<Download> DownloadOf(ModelFiles& files, std::string_view name) {
  const absl::StatusOr<ModelFile> record =
      files.Open(absl::StrCat(kHubDownloadFolder, "/", name, ".metadata"));
  if (!record.ok()) return std::nullopt;
  std::istringstream lines(ReadAll(*record->bytes).value_or(""));
  std::string revision;
  std::string etag;
  double seconds = 0;
  if (!(lines >> revision >> etag >> seconds)) return std::nullopt;
  return Download{.revision = revision, .time = absl::UnixEpoch() + absl::Seconds(seconds)};
}

}  // namespace

absl::Status CheckDownloadedTogether(ModelFiles& files, std::span<const ModelFile> checkpoint) {
  // A download renews the record of config.json even if the file has not changed.
  const std::optional<Download> config = DownloadOf(files, "config.json");
  if (!config) return absl::OkStatus();
  for (const ModelFile& file : checkpoint) {
    const std::optional<Download> weights = DownloadOf(files, file.name);
    // A file that was written after its record is no longer the hub's.
    if (!weights || file.modified > weights->time) continue;
    if (weights->revision != config->revision && weights->time < config->time) {
      return Unavailable(Quote(file.name), " was downloaded from revision ",
                         Quote(weights->revision.substr(0, 7)), ", and config.json later from ",
                         Quote(config->revision.substr(0, 7)),
                         "; let `hf download` finish, or run it again for all the files");
    }
  }
  return absl::OkStatus();
}

}  // namespace torchd
