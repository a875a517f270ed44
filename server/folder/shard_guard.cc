#include "server/folder/shard_guard.h"

#include <algorithm>
#include <system_error>
#include <vector>

#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/format/shards.h"
#include "server/folder/stamp.h"

namespace torchd {
namespace {

constexpr absl::Duration kLongestSettling = absl::Minutes(10);

}  // namespace

bool ShardGuard::IsUntouched(const std::filesystem::path& folder, const std::string& name) const {
  if (!last_.time.empty()) return ChangedAt(folder / name) <= TimeIn(last_.time);
  const auto known = last_.writes.find(Printable(name));
  return known != last_.writes.end() && known->second == LastWriteOf(folder / name);
}

bool ShardGuard::LastSetHas(const std::filesystem::path& folder, const std::string& followed_path,
                            const std::string& name) const {
  return IsSamePlace(folder, followed_path) && last_.digests.contains(Printable(name));
}

bool ShardGuard::IsSamePlace(const std::filesystem::path& folder,
                             const std::string& followed_path) const {
  return Printable(followed_path) == last_.followed_path &&
         (folder_.empty() || Resolved(folder) == folder_);
}

absl::Status ShardGuard::Check(const std::filesystem::path& folder,
                               const std::string& followed_path, std::span<const ModelFile> files,
                               bool trust) {
  const bool has_index = LooksLikeIndex(*files[0].bytes);
  std::vector<std::string> left_behind;
  bool has_changed = false;
  absl::Time first_write = absl::InfiniteFuture();
  absl::Time last_write = ChangedAt(folder / files[0].name);
  for (const ModelFile& file : files) {
    const auto old = last_.digests.find(Printable(file.name));
    const bool is_same = old != last_.digests.end() && old->second == file.sha256;
    has_changed |= !is_same;
    if (has_index && &file == files.data()) continue;
    const absl::Time written = ChangedAt(folder / file.name);
    if (first_write == absl::InfiniteFuture()) last_write = written;
    first_write = std::min(first_write, written);
    last_write = std::max(last_write, written);
    if (is_same && IsUntouched(folder, file.name)) left_behind.push_back(file.name);
  }

  if (!trust && IsSamePlace(folder, followed_path) && has_changed && files.size() > 1 &&
      !last_.digests.empty()) {
    if (!left_behind.empty()) {
      return Unavailable(!has_index || left_behind.size() + 1 < files.size()
                             ? "some shards have changed"
                             : "the index has changed",
                         ", but not yet ", QuoteList(left_behind),
                         "; if that is all, touch those shards or run `torchctl load`");
    }
    // Every shard is new, but they may still mix two checkpoints if a whole set was missed. Wait as
    // long as they took to write, as a writer pauses less within a checkpoint than between two.
    if (const absl::Time settled =
            last_write + std::min(last_write - first_write, kLongestSettling);
        absl::Now() < settled) {
      settles_at_ = settled;
      return Unavailable(
          "the shards may be of two checkpoints, until they have been left alone for as long as "
          "they took to write; `torchctl load` takes them now");
    }
  }
  folder_ = Resolved(folder);
  last_ = {.followed_path = Printable(followed_path)};
  for (const ModelFile& file : files) {
    last_.digests[Printable(file.name)] = file.sha256;
    last_.writes[Printable(file.name)] = LastWriteOf(folder / file.name);
  }
  return absl::OkStatus();
}

}  // namespace torchd
