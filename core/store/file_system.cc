#include "core/store/file_system.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <future>
#include <system_error>
#include <utility>

#include "absl/base/no_destructor.h"

#include "core/tensor/background_pool.h"

namespace torchd {
namespace {

using Path = FileSystem::Path;

constexpr off_t kFlushStep = off_t{8} << 20U;

class Descriptor final : public WritableFile, public FileLock {
 public:
  Descriptor(int descriptor, Path path) : descriptor_(descriptor), path_(std::move(path)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() override { close(descriptor_); }

  static absl::StatusOr<std::unique_ptr<Descriptor>> Open(const Path& path, int flags) {
    const int descriptor = open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (descriptor < 0) return FileError("open", path);
    return std::make_unique<Descriptor>(descriptor, path);
  }

  absl::Status Append(std::string_view bytes) override {
    ABSL_RETURN_IF_ERROR(WriteFully(descriptor_, bytes, path_));
    written_ += std::ssize(bytes);
    // Start writing back early, so that Sync has less to wait for. Sync reports any error.
    if (written_ - flushed_ >= kFlushStep) {
      sync_file_range(descriptor_, flushed_, written_ - flushed_, SYNC_FILE_RANGE_WRITE);
      flushed_ = written_;
    }
    return absl::OkStatus();
  }

  void StartSync() override {
    static absl::NoDestructor<BackgroundPool> syncers("torchd-sync", 4);
    const int copy = started_sync_.valid() ? -1 : fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return;
    std::packaged_task<absl::Status()> sync(
        [file = std::make_unique<Descriptor>(copy, path_)] { return file->Sync(); });
    std::future<absl::Status> result = sync.get_future();
    if (syncers->TryStart(std::move(sync))) started_sync_ = std::move(result);
  }

  absl::Status Sync() override {
    // The kernel reports a failed write to only one fsync.
    if (started_sync_.valid()) {
      ABSL_RETURN_IF_ERROR(started_sync_.get());
    }
    return fsync(descriptor_) == 0 ? absl::OkStatus() : FileError("sync", path_);
  }

  absl::Status Lock() const {
    if (flock(descriptor_, LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
    return errno == EWOULDBLOCK ? Unavailable("the lock is held") : FileError("lock", path_);
  }

 private:
  const int descriptor_;
  const Path path_;
  off_t written_ = 0;
  off_t flushed_ = 0;
  std::future<absl::Status> started_sync_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WritableFile>> FileSystem::OpenForWriting(const Path& path,
                                                                         Mode mode) {
  return Descriptor::Open(path, O_WRONLY | O_CREAT | (mode == Mode::kAppend ? O_APPEND : O_TRUNC));
}

absl::StatusOr<std::unique_ptr<ByteSource>> FileSystem::OpenForReading(const Path& path) {
  return OpenFile(path);
}

absl::Status FileSystem::Rename(const Path& from, const Path& to) {
  return std::rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus()
                                                    : FileError("rename a file to", to);
}

absl::Status FileSystem::Remove(const Path& path) {
  return unlink(path.c_str()) == 0 ? absl::OkStatus() : FileError("remove", path);
}

absl::Status FileSystem::CreateFolders(const Path& path) {
  std::error_code error;
  if (path.empty() || std::filesystem::is_directory(path, error)) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(FileSystem::CreateFolders(path.parent_path()));
  if (mkdir(path.c_str(), S_IRWXU) == 0) return absl::OkStatus();
  const absl::Status failure = FileError("create the folder", path);
  return std::filesystem::is_directory(path, error) ? absl::OkStatus() : failure;
}

absl::Status FileSystem::SyncFolder(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const auto folder, Descriptor::Open(path, O_RDONLY | O_DIRECTORY));
  return folder->Sync();
}

absl::StatusOr<std::vector<std::string>> FileSystem::List(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (!error) return names;
  errno = error.value();
  return FileError("list", folder);
}

absl::StatusOr<std::unique_ptr<FileLock>> FileSystem::Lock(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Descriptor> file, Descriptor::Open(path, O_RDWR | O_CREAT));
  ABSL_RETURN_IF_ERROR(file->Lock());
  return file;
}

}  // namespace torchd
