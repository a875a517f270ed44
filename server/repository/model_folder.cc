#include "server/repository/model_folder.h"

#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"

#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/format/text.h"
#include "server/repository/model_files.h"
#include "server/repository/stamp.h"
#include "server/repository/triton_folder.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// Notes the stamp of each file that it is asked about.
class FilesOnDisk final : public ModelFiles {
 public:
  FilesOnDisk(fs::path folder, std::map<fs::path, std::string>& stamps)
      : folder_(std::move(folder)), stamps_(stamps) {}

  bool Has(const std::string& name) override {
    std::error_code error;
    return fs::symlink_status(Watch(name), error).type() != fs::file_type::not_found;
  }

  absl::StatusOr<SourceFile> Open(const std::string& name) override {
    const fs::path path = Watch(name);
    SourceFile file{.name = name, .modified = ModifiedAt(path)};
    ABSL_ASSIGN_OR_RETURN(file.bytes, OpenFile(path));
    ABSL_ASSIGN_OR_RETURN(file.sha256, Sha256Of(*file.bytes));
    return file;
  }

 private:
  fs::path Watch(const std::string& name) {
    return stamps_.emplace(folder_ / name, StampOf(folder_ / name)).first->first;
  }

  const fs::path folder_;
  std::map<fs::path, std::string>& stamps_;
};

}  // namespace

ModelFolder::ModelFolder(ModelLocation location)
    : location_(std::move(location)), follower_(location_.path) {
  // Stamps that no file has, so that a new folder is due as soon as it has settled.
  const auto await = [this](const char* name) {
    read_[location_.is_folder ? location_.path / name : location_.path] = "unread";
  };
  for (const char* name : kModuleFiles) await(name);
  for (const char* name : kCheckpointNames) await(name);
  await("torchd.yaml");
}

absl::StatusOr<ModelSource> ModelFolder::ReadEarlier() {
  follower_.Reject(followed_);
  return Read(/*asked=*/false);
}

absl::StatusOr<ModelSource> ModelFolder::Read(bool asked) {
  if (asked || Restamp() != read_) follower_.Forget();
  read_.clear();
  const fs::path& path = location_.path;
  ModelSource source;
  if (location_.is_folder) {
    FilesOnDisk files(path, read_);
    source_ = {};
    if (const std::optional<std::set<int64_t>> numbers = TritonVersionsIn(path, files)) {
      ABSL_RETURN_IF_ERROR(ReadTritonFolder(files, location_.name, *numbers, source));
    } else {
      ABSL_RETURN_IF_ERROR(ReadModuleAndConfig(files, Quote(path.native()), source));
      ABSL_RETURN_IF_ERROR(ReadWeights(asked, source));
      if (files.Has("config.pbtxt"))
        source.notes.emplace_back("config.pbtxt is ignored, as no numbered folder has a module");
    }
  } else {
    ABSL_ASSIGN_OR_RETURN(source.module,
                          FilesOnDisk(path.parent_path(), read_).Open(path.filename()));
    source.module_kind = path.extension() == ".pt2" ? kAotInductor : kTorchScript;
  }
  if (Restamp() != read_)
    return absl::UnavailableError("its files changed while they were being read");
  return source;
}

bool ModelFolder::Poll() {
  const Stamps before = std::exchange(polled_, Restamp());
  next_.reset();
  if (polled_ != read_) return polled_ == before;
  if (source_.path.empty()) return false;
  if (Follower::Found newest = follower_.Newest(source_, /*settled=*/true); newest != followed_)
    next_ = std::move(newest);
  return next_.has_value();
}

absl::Status ModelFolder::ReadWeights(bool asked, ModelSource& source) {
  source_ = source.config.source.is_in_bucket() ? SourceConfig() : source.config.source;
  const std::optional<Follower::Found> polled = std::exchange(next_, std::nullopt);
  followed_ = source_.path.empty() ? Follower::Found()
              : polled && !asked   ? *polled
                                   : follower_.Newest(source_, /*settled=*/false);
  // The follower watches what it found. A trainer's other writes must not hold this folder up.
  Stamps unwatched;
  const bool follows = !followed_.match.empty();
  const fs::path folder = follows ? followed_.file.parent_path() : location_.path;
  FilesOnDisk files(folder, follows ? unwatched : read_);
  if (!follows) {
    for (const char* name : kCheckpointNames) files.Has(name);
  }
  const std::string name = follows ? followed_.file.filename().native() : CheckpointNameIn(folder);
  if (name.empty()) return absl::OkStatus();
  source.followed_path = followed_.match;
  ABSL_ASSIGN_OR_RETURN(source.checkpoint, ReadCheckpoint(files, name));
  return shards_.Check(folder, source.followed_path, source.checkpoint, asked);
}

ModelFolder::Stamps ModelFolder::Restamp() const {
  Stamps stamps = read_;
  for (auto& [path, stamp] : stamps) stamp = StampOf(path);
  return stamps;
}

}  // namespace torchd
