#include "server/repository/shard_guard.h"

#include <algorithm>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"

#include "core/format/text.h"
#include "server/repository/stamp.h"

namespace torchd {

void ShardGuard::Restore(const VersionRecord& record, const std::string& followed_path) {
  followed_path_ = followed_path;
  for (const StoredFile& file : record.checkpoint) digests_[file.name] = file.sha256;
  written_ = TimeIn(record.created);
}

absl::Status ShardGuard::Check(const std::filesystem::path& folder,
                               const std::string& followed_path, std::span<const SourceFile> files,
                               bool trust) {
  std::error_code error;
  const std::filesystem::path real_folder = std::filesystem::canonical(folder, error);
  const bool is_same_place =
      followed_path == followed_path_ && (folder_.empty() || real_folder == folder_);
  std::vector<std::string> left_behind;
  absl::Time last_change = absl::InfinitePast();
  absl::Time last_write = absl::InfinitePast();
  for (const SourceFile& shard : files.subspan(1)) {
    const absl::Time written = ChangedAt(folder / shard.name);
    last_write = std::max(last_write, written);
    const auto old = digests_.find(shard.name);
    if (old == digests_.end() || old->second != shard.sha256) {
      last_change = std::max(last_change, written);
    } else if (written <= written_) {
      left_behind.push_back(shard.name);
    }
  }
  if (!trust && is_same_place && !left_behind.empty() && last_change != absl::InfinitePast()) {
    // The set that it vouches for is not known to be whole, so the last whole one stays.
    if (ChangedAt(folder / files[0].name) > last_change) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("some shards have changed, but not yet ", QuoteList(left_behind),
                     "; if that is all, touch the index or run `torchctl load`"));
  }
  followed_path_ = followed_path;
  folder_ = real_folder;
  written_ = last_write;
  digests_.clear();
  for (const SourceFile& file : files) digests_[file.name] = file.sha256;
  return absl::OkStatus();
}

}  // namespace torchd
