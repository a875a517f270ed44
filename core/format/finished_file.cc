#include "core/format/finished_file.h"

#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdint>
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

// Whether some of the file's first `size` bytes have space on disk that is not written yet.
bool HasUnwrittenExtent(int file, uint64_t size, uint32_t flags) {
  alignas(fiemap) std::array<std::byte, sizeof(fiemap) + sizeof(fiemap_extent)> buffer{};
  auto* const map = new (buffer.data()) fiemap{.fm_flags = flags, .fm_extent_count = 1};
  const fiemap_extent& extent = map->fm_extents[0];
  for (; map->fm_start < size; map->fm_start = extent.fe_logical + extent.fe_length) {
    map->fm_length = size - map->fm_start;
    if (ioctl(file, FS_IOC_FIEMAP, map) != 0 || map->fm_mapped_extents == 0) break;
    if ((extent.fe_flags & FIEMAP_EXTENT_UNWRITTEN) != 0) return true;
  }
  return false;
}

}  // namespace

bool HasHoles(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return false;
  const off_t size = lseek(file, 0, SEEK_END);
  const off_t hole = lseek(file, 0, SEEK_HOLE);
  // SEEK_HOLE misses space that fallocate reserved, once any reader has had it cached. Data on its
  // way to the disk is unwritten too, so such an extent counts only if it outlasts a sync.
  const bool has_holes =
      hole >= 0 && (hole < size || (HasUnwrittenExtent(file, size, 0) &&
                                    HasUnwrittenExtent(file, size, FIEMAP_FLAG_SYNC)));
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
