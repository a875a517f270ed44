#include "core/loading/crashes.h"

#include <sys/stat.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/store/file_system.h"

namespace torchd {
namespace {

std::string MarkerPrefix(const std::string& model) { return Sha256Of(model).substr(0, 16) + "-"; }

}  // namespace

Activity Crashes::Loading(const std::string& model, const VersionRecord& record,
                          bool blames_module) const {
  return Activity({.model = model,
                   .version = record.number,
                   .crash_marker = MarkerOf(model, record, blames_module)});
}

absl::Status Crashes::CheckNotSetAside(const std::string& model,
                                       const VersionRecord& record) const {
  for (const bool blames_module : {true, false}) {
    // The folder may be under /tmp, where anyone can write.
    struct stat marker{};
    if (lstat(MarkerOf(model, record, blames_module).c_str(), &marker) != 0 ||
        marker.st_uid != geteuid())
      continue;
    return FailedPrecondition(
        "it is set aside, as the daemon crashed while loading it; change its files, or `torchctl "
        "load` tries again");
  }
  return absl::OkStatus();
}

void Crashes::Forgive(const std::string& model) const {
  FileSystem files;
  for (const std::string& name : LocalDisk().NamesIn(folder_)) {
    if (name.starts_with(MarkerPrefix(model))) files.Remove(folder_ / name).IgnoreError();
  }
}

std::filesystem::path Crashes::MarkerOf(const std::string& model, const VersionRecord& record,
                                        bool blames_module) const {
  if (folder_.empty()) return {};
  const std::string files = absl::StrCat(record.module.sha256, record.config.sha256,
                                         blames_module ? "" : record.weights_id());
  return folder_ / (MarkerPrefix(model) + Sha256Of(files).substr(0, 32));
}

}  // namespace torchd
