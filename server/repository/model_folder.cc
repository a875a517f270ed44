#include "server/repository/model_folder.h"

#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/format/finished_file.h"
#include "core/format/sha256.h"
#include "core/format/shards.h"
#include "core/loading/module_kinds.h"
#include "core/models/folder_description.h"
#include "core/store/extents.h"
#include "server/folder/model_files.h"
#include "server/folder/stamp.h"
#include "server/repository/hub_download.h"
#include "server/triton/folder.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

// Records the stamp of each file that is asked for, and any file that is still being written.
class FilesOnDisk final : public ModelFiles {
 public:
  FilesOnDisk(fs::path folder, std::map<fs::path, std::string>& stamps, fs::path& open_file,
              KnownSurveys& surveys)
      : folder_(std::move(folder)), stamps_(stamps), open_file_(open_file), surveys_(surveys) {}

  bool Has(const std::string& name) override {
    std::error_code error;
    return fs::symlink_status(Watch(name), error).type() != fs::file_type::not_found;
  }

  absl::StatusOr<ModelFile> Open(const std::string& name) override {
    const fs::path path = Watch(name);
    if (IsOpenForWriting(path)) {
      open_file_ = path;
      return Unavailable(Quote(name) +
                         " is still open for writing, so it may be truncated or half filled");
    }
    ModelFile file{.name = name, .modified = LocalDisk().Modified(path)};
    const std::string stamp = StampOf(path);
    ABSL_ASSIGN_OR_RETURN(const SharedBytes bytes, OpenFile(path));
    ABSL_ASSIGN_OR_RETURN(Survey survey, surveys_.Of(path, stamp, bytes));
    file.sha256 = std::move(survey.sha256);
    file.bytes = CheckedAgainst(std::move(survey.extents), bytes,
                                Unavailable(Quote(name), " changed while it was being read"));
    return file;
  }

 private:
  fs::path Watch(const std::string& name) {
    return stamps_.emplace(folder_ / name, StampOf(folder_ / name)).first->first;
  }

  const fs::path folder_;
  std::map<fs::path, std::string>& stamps_;
  fs::path& open_file_;
  KnownSurveys& surveys_;
};

constexpr size_t kMaxPassedOver = 8;

// Refuses a checkpoint with unwritten holes, unless it was accepted before.
absl::Status CheckFilled(ModelFiles& files, const fs::path& folder, const std::string& name,
                         const ShardGuard& accepted) {
  for (const NamedBytes& part :
       OpenCheckpointFiles(folder / name).value_or(std::vector<NamedBytes>())) {
    if (files.Has(part.name) && !accepted.IsUntouched(folder, part.name) &&
        HasHoles(folder / part.name)) {
      return Unavailable("part of ", Quote(part.name),
                         " has not been written; if it is sparse on purpose, copy it with `cp "
                         "--sparse=never`, or run `torchctl load`");
    }
  }
  return absl::OkStatus();
}

// Finds a temporary file that is about to replace `name`. rsync and cloud tools write under a
// similar name and then rename, often after they have delivered the next model's config.json.
// `hf download` does the same, with names that do not tell which file is coming.
fs::path ArrivingInPlaceOf(const fs::path& folder, const std::string& name) {
  for (const std::string& other : LocalDisk().NamesIn(folder)) {
    const bool is_temporary = absl::StrContains(other, name) || other.starts_with(".tmp");
    if (other != name && is_temporary && IsOpenForWriting(folder / other)) return folder / other;
  }
  const fs::path downloads = folder / kHubDownloadFolder;
  for (const std::string& other : LocalDisk().NamesIn(downloads)) {
    if (other.ends_with(".incomplete") && IsOpenForWriting(downloads / other))
      return downloads / other;
  }
  return {};
}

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

absl::StatusOr<FolderContents> ModelFolder::ReadEarlier() {
  follower_.Reject(followed_);
  return Read(/*asked=*/false, standing_);
}

absl::StatusOr<FolderContents> ModelFolder::Read(bool asked, const SourceConfig& standing) {
  standing_ = standing;
  open_file_.clear();
  weights_.clear();
  shards_.StopWaiting();
  shards_aside_.StopWaiting();
  if (asked || Restamp() != read_) follower_.Forget();
  read_.clear();
  surveys_.StartRound(/*forget_all=*/asked);
  const fs::path& path = location_.path;
  FolderContents contents{.is_asked_for = asked};
  if (location_.is_folder) {
    FilesOnDisk files(path, read_, open_file_, surveys_);
    source_ = {};
    if (const std::optional<std::set<int64_t>> numbers = TritonVersionsIn(path, files)) {
      ABSL_RETURN_IF_ERROR(ReadTritonFolder(files, location_.name, *numbers, contents));
    } else {
      ABSL_RETURN_IF_ERROR(ReadModuleAndConfig(files, Quote(path.native()), contents));
      FindFollowed(asked, contents);
      ABSL_RETURN_IF_ERROR(ReadWeights(asked, contents));
      // An adapter from the source takes the place of the folder's own.
      Stamps unwatched;
      FilesOnDisk followed(followed_.folder, unwatched, open_file_, surveys_);
      if (followed_.match.empty() || followed_.has_adapter) {
        ABSL_RETURN_IF_ERROR(
            ReadAdapter(followed_.match.empty() ? files : followed, contents.checkpoint));
      }
      contents.adapter_came_alone = followed_.is_adapter_only();
      if (!followed_.match.empty()) {
        ABSL_RETURN_IF_ERROR(ReadAssets(followed, contents.source_assets));
      }
      if (files.Has("config.pbtxt"))
        contents.notes.emplace_back("config.pbtxt is ignored, as no numbered folder has a module");
    }
  } else {
    ABSL_ASSIGN_OR_RETURN(
        contents.module,
        FilesOnDisk(path.parent_path(), read_, open_file_, surveys_).Open(path.filename()));
    contents.module_kind = KindOfArchive(contents.module.name, contents.module.bytes);
  }
  if (Restamp() != read_) return Unavailable("its files changed while they were being read");
  return contents;
}

void ModelFolder::MarkUnread() {
  for (auto& [path, stamp] : read_) stamp = "unread";
}

bool ModelFolder::Poll() {
  const Stamps before = std::exchange(polled_, Restamp());
  next_.reset();
  if (polled_ != read_) return polled_ == before;
  if (absl::Now() >= std::min(shards_.settles_at(), shards_aside_.settles_at()) ||
      (!open_file_.empty() && !IsOpenForWriting(open_file_)))
    return true;
  if (source_.path.empty()) return false;
  if (DiskFollower::Found newest = follower_.Newest(source_, /*settled=*/true); newest != followed_)
    next_ = std::move(newest);
  return next_.has_value();
}

void ModelFolder::FindFollowed(bool asked, FolderContents& contents) {
  contents.follows = contents.config.stated.source ? contents.config.source : standing_;
  source_ = contents.follows.is_in_bucket() ? SourceConfig() : contents.follows;
  const std::optional<DiskFollower::Found> polled = std::exchange(next_, std::nullopt);
  followed_ = source_.path.empty() ? DiskFollower::Found()
              : polled && !asked   ? *polled
                                   : follower_.Newest(source_, /*settled=*/false);
  contents.followed_path = followed_.match;
  contents.folder = location_.path;
}

absl::Status ModelFolder::ReadWeights(bool asked, FolderContents& contents) {
  // The follower watches the source's files itself. A trainer's other writes must not delay this
  // folder.
  Stamps unwatched;
  // An adapter that the source has by itself goes on the folder's own weights.
  const bool follows = !followed_.match.empty() && !followed_.is_adapter_only();
  const std::string followed_path = follows ? followed_.match : "";
  const fs::path folder = follows ? followed_.file.parent_path() : location_.path;
  FilesOnDisk files(folder, follows ? unwatched : read_, open_file_, surveys_);
  std::string name = followed_.file.filename();
  if (follows) {
    ABSL_ASSIGN_OR_RETURN(const DescribingFiles describing, ReadDescribingFiles(followed_.folder));
    ABSL_ASSIGN_OR_RETURN(contents.checkpoint_description, DescriptionOf(describing));
  } else {
    for (const char* usual : kCheckpointNames) files.Has(usual);
    ABSL_ASSIGN_OR_RETURN(name, CheckpointNameIn(folder));
    if (contents.follows.path.empty())
      weights_ = folder / (name.empty() ? contents.module.name : name);
    if (name.empty()) return absl::OkStatus();
    if (!asked) {
      open_file_ = ArrivingInPlaceOf(folder, name);
      if (!open_file_.empty()) {
        return Unavailable(Quote(open_file_.lexically_relative(folder).native()),
                           " is being written, and may replace ", Quote(name));
      }
      ABSL_RETURN_IF_ERROR(CheckFilled(files, folder, name, shards_));
    }
  }
  std::string advice;  // ends the error if the checkpoint cannot be read
  // A newer index was passed over because shards are missing. If its shards have served before,
  // they are being rewritten, and the older file must not come back meanwhile.
  if (const std::string index = name + ".index.json";
      LocalDisk().Modified(folder / index) > LocalDisk().Modified(folder / name) &&
      WeightsNamedByConfig(follows ? followed_.folder : folder).value_or("").empty()) {
    files.Has(".");  // so that shards are noticed when they arrive
    if (shards_.LastSetHas(folder, followed_path, index)) {
      advice = absl::StrCat("; to serve ", Quote(name), " instead, remove ", Quote(index));
      name = index;
    }
  }
  // A source that names a file has no rivals for it.
  if (follows ? followed_.file != location_.path / followed_.match : !weights_.empty())
    weights_ = folder / name;
  absl::StatusOr<std::vector<ModelFile>> checkpoint = ReadCheckpoint(files, name);
  if (!checkpoint.ok())
    return Reword(checkpoint.status(), absl::StrCat(checkpoint.status().message(), advice));
  contents.checkpoint = *std::move(checkpoint);
  std::vector<ModelFile> together = contents.checkpoint;  // named from `folder`
  const fs::path top = follows ? followed_.folder : folder;
  FilesOnDisk whole(top, follows ? unwatched : read_, open_file_, surveys_);
  ABSL_RETURN_IF_ERROR(ReadStepWeights(whole, contents.checkpoint));
  if (!follows) {
    ABSL_RETURN_IF_ERROR(CheckDownloadedTogether(files, contents.checkpoint));
  }
  for (ModelFile step : std::span(contents.checkpoint).subspan(together.size())) {
    step.name = (top / step.name).lexically_relative(folder);
    together.push_back(std::move(step));
  }
  const bool is_aside = !follows && !source_.path.empty() && !shards_.last().followed_path.empty();
  ABSL_RETURN_IF_ERROR(
      (is_aside ? shards_aside_ : shards_)
          .Check(folder, followed_path, together, asked || (follows && followed_.is_marked)));
  contents.taken = shards_.last();
  return absl::OkStatus();
}

std::vector<std::string> ModelFolder::PassedOver(const Followed& last) const {
  std::vector<std::string> passed;
  if (!source_.path.empty()) passed = follower_.PassedOver(followed_, last);
  for (const std::string& name : NewerCheckpointsBeside(weights_)) {
    passed.push_back(absl::StrCat(Quote(name), ": it is newer than ",
                                  Quote(weights_.filename().native()),
                                  ", which is in use; rename it, or name it as `source`"));
  }
  if (passed.size() > kMaxPassedOver) passed.resize(kMaxPassedOver);
  return passed;
}

ModelFolder::Stamps ModelFolder::Restamp() const {
  Stamps stamps = read_;
  for (auto& [path, stamp] : stamps) stamp = StampOf(path);
  return stamps;
}

}  // namespace torchd
