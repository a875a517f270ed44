#include "server/folder/stamp.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>

#include "absl/strings/str_cat.h"

namespace torchd {

namespace {

std::string WriteIn(const struct stat& status) {
  return absl::StrCat(status.st_ino, " ", status.st_size, " ", status.st_mtim.tv_sec, ".",
                      status.st_mtim.tv_nsec);
}

}  // namespace

std::string StampOf(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return absl::StrCat(status.st_dev, " ", WriteIn(status), " ", status.st_ctim.tv_sec, ".",
                      status.st_ctim.tv_nsec);
}

std::string LastWriteOf(const std::filesystem::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? WriteIn(status) : "";
}

std::string Resolved(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::canonical(path, error);
}

absl::Time ChangedAt(const std::filesystem::path& path) {
  struct stat file{};
  struct stat link{};
  if (stat(path.c_str(), &file) != 0 || lstat(path.c_str(), &link) != 0)
    return absl::InfinitePast();
  return std::max(absl::TimeFromTimespec(file.st_ctim), absl::TimeFromTimespec(link.st_ctim));
}

bool IsOpenForWriting(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) return false;
  // A network file system also refuses a lease that its server has not granted.
  constexpr std::array<int64_t, 3> kNfsAndSmb = {0x6969, 0xfe534d42, 0xff534d42};
  struct statfs disk{};
  const bool is_remote =
      fstatfs(file, &disk) != 0 || std::ranges::count(kNfsAndSmb, disk.f_type) > 0;
  // A writer that opens the file during the lease signals us. SIGURG is ignored by default.
  const bool is_open = !is_remote && fcntl(file, F_SETSIG, SIGURG) == 0 &&
                       fcntl(file, F_SETLEASE, F_RDLCK) != 0 && errno == EAGAIN;
  close(file);
  return is_open;
}

}  // namespace torchd
