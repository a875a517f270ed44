#include "tests/support/faulty_files.h"

#include <fstream>
#include <utility>

#include "absl/status/status_macros.h"

namespace torchd::test {

class FaultyFiles::File final : public WritableFile {
 public:
  File(FaultyFiles& files, Path path, std::unique_ptr<WritableFile> real)
      : files_(files),
        path_(std::move(path)),
        inode_(files.live_.at(path_)),
        real_(std::move(real)) {}

  absl::Status Append(std::string_view bytes) override {
    return files_.Attempt("write", path_, [&](bool is_failing) {
      if (is_failing) bytes.remove_suffix(bytes.size() / 2);
      inode_->written += bytes;
      return real_->Append(bytes);
    });
  }

  absl::Status Sync() override {
    return files_.Attempt("sync", path_, [&](bool /*is_failing*/) {
      inode_->synced = inode_->written;
      return absl::OkStatus();
    });
  }

 private:
  FaultyFiles& files_;
  const Path path_;
  const std::shared_ptr<Inode> inode_;
  const std::unique_ptr<WritableFile> real_;
};

void FaultyFiles::FailCall(int index, DiskFault fault) {
  calls_.clear();
  failing_ = index;
  fault_ = fault;
}

absl::Status FaultyFiles::Attempt(const std::string& action, const Path& path,
                                  absl::FunctionRef<absl::Status(bool)> work) {
  const auto index = std::ssize(calls_);
  calls_.push_back(
      action + " " +
      (path.parent_path().filename() == "staging" ? "staged" : path.filename().native()));
  if (failing_ < 0 || index < failing_) return work(false);
  if (fault_ == DiskFault::kFullDisk) {
    if (action == "write") work(true).IgnoreError();
    const bool grows = action == "write" || action == "open" || action == "create";
    return grows ? absl::ResourceExhaustedError("No space left on device") : work(false);
  }
  if (fault_ != DiskFault::kPowerCut && index > failing_) return work(false);
  if (fault_ == DiskFault::kLateError) work(true).IgnoreError();
  return absl::UnavailableError("Input/output error");
}

absl::StatusOr<std::unique_ptr<WritableFile>> FaultyFiles::OpenForWriting(const Path& path,
                                                                          Mode mode) {
  std::unique_ptr<WritableFile> real;
  ABSL_RETURN_IF_ERROR(Attempt("open", path, [&](bool /*is_failing*/) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(real, FileSystem::OpenForWriting(path, mode));
    Inode& inode = *live_.try_emplace(path, std::make_shared<Inode>()).first->second;
    if (mode == Mode::kTruncate) inode = {};
    return absl::OkStatus();
  }));
  return std::make_unique<File>(*this, path, std::move(real));
}

absl::StatusOr<std::unique_ptr<ByteSource>> FaultyFiles::OpenForReading(const Path& path) {
  ABSL_RETURN_IF_ERROR(Attempt("read", path, [](bool /*is_failing*/) { return absl::OkStatus(); }));
  return FileSystem::OpenForReading(path);
}

absl::StatusOr<std::vector<std::string>> FaultyFiles::List(const Path& folder) {
  ABSL_RETURN_IF_ERROR(
      Attempt("list", folder, [](bool /*is_failing*/) { return absl::OkStatus(); }));
  return FileSystem::List(folder);
}

absl::Status FaultyFiles::Rename(const Path& from, const Path& to) {
  return Attempt("rename", from, [&](bool /*is_failing*/) -> absl::Status {
    ABSL_RETURN_IF_ERROR(FileSystem::Rename(from, to));
    live_[to] = live_.extract(from).mapped();
    return absl::OkStatus();
  });
}

absl::Status FaultyFiles::Remove(const Path& path) {
  return Attempt("remove", path, [&](bool /*is_failing*/) {
    live_.erase(path);
    return FileSystem::Remove(path);
  });
}

absl::Status FaultyFiles::CreateFolders(const Path& path) {
  return Attempt("create", path, [&](bool /*is_failing*/) {
    for (Path folder = path; folder != root_; folder = folder.parent_path())
      live_.try_emplace(folder, std::make_shared<Inode>(Inode{.is_folder = true}));
    return FileSystem::CreateFolders(path);
  });
}

absl::Status FaultyFiles::SyncFolder(const Path& path) {
  return Attempt("sync", path, [&](bool /*is_failing*/) {
    const auto is_inside = [&](const auto& entry) { return entry.first.parent_path() == path; };
    std::erase_if(synced_, is_inside);
    for (const auto& entry : live_) {
      if (is_inside(entry)) synced_.insert(entry);
    }
    return absl::OkStatus();
  });
}

void FaultyFiles::Salvage(const Path& folder, Loss loss) const {
  const bool keeps_names = loss == Loss::kNothing || loss == Loss::kContents;
  for (const auto& [path, inode] : keeps_names ? live_ : synced_) {
    const Path copy = folder / path.lexically_relative(root_);
    if (!exists(copy.parent_path()) || (loss == Loss::kAllButRemovals && !live_.contains(path)))
      continue;
    if (inode->is_folder) {
      create_directory(copy);
    } else {
      std::ofstream(copy) << (loss == Loss::kNothing ? inode->written : inode->synced);
    }
  }
}

}  // namespace torchd::test
