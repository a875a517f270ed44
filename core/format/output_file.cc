#include "core/format/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <random>
#include <system_error>

#include "absl/strings/str_cat.h"

#include "core/format/byte_source.h"

namespace torchd {

namespace fs = std::filesystem;

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const fs::path& path) {
  std::unique_ptr<OutputFile> file(new OutputFile);
  std::error_code error;
  file->path_ = path;
  if (fs::is_other(path, error)) {
    file->descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    if (path.has_parent_path()) fs::create_directories(path.parent_path(), error);
    // A link is written through: it may be /dev/stdout.
    if (fs::is_symlink(path, error) && fs::exists(path, error))
      file->path_ = fs::canonical(path, error);
    const fs::path temporary =
        file->path_.parent_path() / absl::StrCat(".torchd-", std::random_device()(), ".part");
    file->descriptor_ = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file->descriptor_ >= 0) file->temporary_ = temporary;
  }
  if (file->descriptor_ < 0) return FileError("write", path);
  return file;
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

absl::Status OutputFile::Append(std::string_view bytes) {
  return WriteFully(descriptor_, bytes, path_);
}

absl::Status OutputFile::Commit() {
  if (temporary_.empty()) return absl::OkStatus();
  if (fsync(descriptor_) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0)
    return FileError("write", path_);
  temporary_.clear();
  return absl::OkStatus();
}

}  // namespace torchd
