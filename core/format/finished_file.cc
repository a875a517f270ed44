#include "core/format/finished_file.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <memory>
#include <utility>

#include "core/base/text.h"
#include "core/format/byte_source.h"

namespace torchd {
namespace {

class UnchangingSource final : public ByteSource {
 public:
  UnchangingSource(SharedBytes file, std::filesystem::path path, const struct stat& first)
      : file_(std::move(file)), path_(std::move(path)), first_(first) {}

  uint64_t size() const override { return file_->size(); }

  absl::Status ReadAt(uint64_t offset, std::span<char> out) const override {
    absl::Status read = file_->ReadAt(offset, out);
    struct stat now{};
    if (stat(path_.c_str(), &now) != 0 || now.st_ino != first_.st_ino ||
        (now.st_size == first_.st_size && now.st_mtim.tv_sec == first_.st_mtim.tv_sec &&
         now.st_mtim.tv_nsec == first_.st_mtim.tv_nsec)) {
      return read;
    }
    return DataLoss(Quote(path_.native()), " was written to while it was being sent");
  }

 private:
  const SharedBytes file_;
  const std::filesystem::path path_;
  const struct stat first_;
};

// Space that fallocate reserved counts as a hole only while it is not cached, and any reader of the
// file caches it. This drops those pages again. The kernel keeps the ones that were written to.
void UncacheReservedSpace(int file) {
  alignas(fiemap) std::array<std::byte, sizeof(fiemap) + sizeof(fiemap_extent)> buffer{};
  auto* const map = new (buffer.data()) fiemap{.fm_extent_count = 1};
  const fiemap_extent& extent = map->fm_extents[0];
  for (;; map->fm_start = extent.fe_logical + extent.fe_length) {
    map->fm_length = FIEMAP_MAX_OFFSET;
    if (ioctl(file, FS_IOC_FIEMAP, map) != 0 || map->fm_mapped_extents == 0) return;
    if ((extent.fe_flags & FIEMAP_EXTENT_UNWRITTEN) != 0) {
      posix_fadvise(file, static_cast<off_t>(extent.fe_logical),
                    static_cast<off_t>(extent.fe_length), POSIX_FADV_DONTNEED);
    }
  }
}

}  // namespace

bool HasHoles(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return false;
  UncacheReservedSpace(file);
  const off_t hole = lseek(file, 0, SEEK_HOLE);
  const bool has_holes = hole >= 0 && hole < lseek(file, 0, SEEK_END);
  close(file);
  return has_holes;
}

absl::StatusOr<SharedBytes> OpenUnchangingFile(const std::filesystem::path& path) {
  struct stat first{};
  if (stat(path.c_str(), &first) != 0) return FileError("open", path);
  ABSL_ASSIGN_OR_RETURN(SharedBytes file, OpenFile(path));
  return std::make_shared<UnchangingSource>(std::move(file), path, first);
}

}  // namespace torchd
