#include "core/format/byte_source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/base/text.h"

namespace torchd {
namespace {

class FileSource final : public ByteSource {
 public:
  FileSource(int descriptor, uint64_t size, std::filesystem::path path)
      : descriptor_(descriptor), size_(size), path_(std::move(path)) {}
  FileSource(const FileSource&) = delete;
  FileSource& operator=(const FileSource&) = delete;
  ~FileSource() override { close(descriptor_); }

  uint64_t size() const override { return size_; }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    while (!out.empty()) {
      const ssize_t count = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) return FileError("read", path_);
      if (count == 0) return DataLoss(Quote(path_.native()), " ends early, at byte ", offset);
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

 private:
  const int descriptor_;
  const uint64_t size_;
  const std::filesystem::path path_;
};

class MemorySource final : public ByteSource {
 public:
  explicit MemorySource(std::string bytes) : bytes_(std::move(bytes)) {}

  uint64_t size() const override { return bytes_.size(); }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    if (offset > bytes_.size() || out.size() > bytes_.size() - offset)
      return DataLoss("the data ends early, at byte ", bytes_.size());
    bytes_.copy(out.data(), out.size(), offset);
    return absl::OkStatus();
  }

 private:
  const std::string bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ByteSource>> OpenFile(const std::filesystem::path& path) {
  // O_NONBLOCK, so that a named pipe is refused and not waited for.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return FileError("open", path);
  absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return FileError("examine", path);
  if (!S_ISREG(status.st_mode)) {
    return InvalidArgument(Quote(path.native()), S_ISDIR(status.st_mode)
                                                     ? " is a folder, not a file"
                                                     : " is not a regular file");
  }
  std::move(closer).Cancel();
  return DescriptorSource(descriptor, status.st_size, path);
}

std::unique_ptr<ByteSource> DescriptorSource(int descriptor, uint64_t size,
                                             const std::filesystem::path& path) {
  return std::make_unique<FileSource>(descriptor, size, path);
}

std::unique_ptr<ByteSource> StringSource(std::string bytes) {
  return std::make_unique<MemorySource>(std::move(bytes));
}

absl::StatusOr<std::string> ReadAll(const ByteSource& source) {
  std::string bytes(source.size(), '\0');
  ABSL_RETURN_IF_ERROR(source.ReadAt(0, bytes));
  return bytes;
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const auto source, OpenFile(path));
  return ReadAll(*source);
}

absl::Status ForEachChunk(const ByteSource& source,
                          absl::FunctionRef<absl::Status(std::string_view)> consume) {
  std::string buffer;
  for (uint64_t offset = 0; offset < source.size(); offset += buffer.size()) {
    buffer.resize(std::min<uint64_t>(kChunkSize, source.size() - offset));
    ABSL_RETURN_IF_ERROR(source.ReadAt(offset, buffer));
    ABSL_RETURN_IF_ERROR(consume(buffer));
  }
  return absl::OkStatus();
}

absl::Status FileError(std::string_view action, const std::filesystem::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", Quote(path.native())));
}

absl::Status WriteFully(int descriptor, std::string_view bytes, const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("write", path);
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

}  // namespace torchd
