#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"

#include "core/store/file_system.h"

namespace torchd::test {

// The real file system, except that it notes each call that changes something, and can fail one.
class FailingFiles final : public FileSystem {
 public:
  // Forgets the calls so far, and fails the one with this index from now; -1 for none.
  void FailCall(int index) {
    calls_.clear();
    failing_ = index;
  }

  // Like "sync manifest.json.new".
  const std::vector<std::string>& calls() const { return calls_; }

  absl::StatusOr<std::unique_ptr<WritableFile>> OpenForWriting(const Path& path,
                                                               Mode mode) override {
    ABSL_RETURN_IF_ERROR(Note("open", path));
    ABSL_ASSIGN_OR_RETURN(auto file, FileSystem::OpenForWriting(path, mode));
    return std::make_unique<File>(*this, path, std::move(file));
  }

  absl::Status Rename(const Path& from, const Path& to) override {
    ABSL_RETURN_IF_ERROR(Note("rename", from));
    return FileSystem::Rename(from, to);
  }

  absl::Status SyncFolder(const Path& path) override {
    ABSL_RETURN_IF_ERROR(Note("sync", path));
    return FileSystem::SyncFolder(path);
  }

 private:
  class File final : public WritableFile {
   public:
    File(FailingFiles& files, Path path, std::unique_ptr<WritableFile> real)
        : files_(files), path_(std::move(path)), real_(std::move(real)) {}

    absl::Status Append(std::string_view bytes) override {
      absl::Status noted = files_.Note("write", path_);
      ABSL_RETURN_IF_ERROR(real_->Append(noted.ok() ? bytes : bytes.substr(0, bytes.size() / 2)));
      return noted;
    }

    absl::Status Sync() override {
      ABSL_RETURN_IF_ERROR(files_.Note("sync", path_));
      return real_->Sync();
    }

   private:
    FailingFiles& files_;
    Path path_;
    std::unique_ptr<WritableFile> real_;
  };

  absl::Status Note(const std::string& action, const Path& path) {
    calls_.push_back(
        action + " " +
        (path.parent_path().filename() == "staging" ? "staged" : path.filename().native()));
    return std::ssize(calls_) - 1 == failing_
               ? absl::ResourceExhaustedError("No space left on device")
               : absl::OkStatus();
  }

  std::vector<std::string> calls_;
  int failing_ = -1;
};

}  // namespace torchd::test
