#include "core/store/disk_reserve.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"

namespace torchd {
namespace {

constexpr int kPieces = 16;
constexpr size_t kPieceSize = size_t{64} << 10U;

}  // namespace

absl::Status DiskReserve::Fill() {
  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(files_.CreateFolders(folder_));
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> present, files_.List(folder_));
  for (int piece = 0; piece < kPieces; ++piece) {
    const std::string name = absl::StrCat(piece);
    if (std::ranges::count(present, name) > 0) continue;
    // Zeros would take no room on a disk that compresses.
    std::string noise(kPieceSize, '\0');
    std::mt19937 random(std::random_device{}());
    for (char& byte : noise) byte = static_cast<char>(random());
    ABSL_ASSIGN_OR_RETURN(const auto file,
                          files_.OpenForWriting(folder_ / name, FileSystem::Mode::kTruncate));
    if (absl::Status written = file->Append(noise); !written.ok()) {
      files_.Remove(folder_ / name).IgnoreError();
      return written;
    }
  }
  return absl::OkStatus();
}

bool DiskReserve::Spend() {
  const absl::MutexLock lock(mutex_);
  const absl::StatusOr<std::vector<std::string>> present = files_.List(folder_);
  return present.ok() && !present->empty() && files_.Remove(folder_ / present->back()).ok();
}

}  // namespace torchd
