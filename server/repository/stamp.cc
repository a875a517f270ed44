#include "server/repository/stamp.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace torchd {

std::string StampOf(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return absl::StrCat(status.st_dev, " ", status.st_ino, " ", status.st_size, " ",
                      status.st_mtim.tv_sec, ".", status.st_mtim.tv_nsec, " ",
                      status.st_ctim.tv_sec, ".", status.st_ctim.tv_nsec);
}

std::optional<absl::Time> ModifiedAt(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return absl::TimeFromTimespec(status.st_mtim);
}

absl::Time ChangedAt(const std::filesystem::path& path) {
  struct stat file{};
  struct stat link{};
  if (stat(path.c_str(), &file) != 0 || lstat(path.c_str(), &link) != 0)
    return absl::InfinitePast();
  return std::max(absl::TimeFromTimespec(file.st_ctim), absl::TimeFromTimespec(link.st_ctim));
}

}  // namespace torchd
