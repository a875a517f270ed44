#include "core/transfer/chunk_index.h"

#include <algorithm>
#include <ranges>

#include "absl/cleanup/cleanup.h"

#include "core/format/chunks.h"

namespace torchd {
namespace {

constexpr size_t kMaxOfferedBytes = size_t{3} << 20U;  // within any client's limit on a message
constexpr size_t kMaxKnownBytes = size_t{32} << 20U;
constexpr size_t kMaxKnownFiles = 4096;

}  // namespace

std::vector<std::shared_ptr<const ChunkIndex::File>> ChunkIndex::FilesOf(const Model& model,
                                                                         bool with_modules) {
  const std::shared_ptr<const ModelStatus> status = model.status();
  std::vector<int64_t> numbers = {status->manifest.current()};
  for (const int64_t number : std::views::reverse(status->manifest.versions)) {
    if (numbers.size() < max_versions_ && number != numbers[0]) numbers.push_back(number);
  }
  std::vector<std::shared_ptr<const File>> offered;
  std::set<std::string> digests;
  size_t offered_bytes = 0;
  int bits = 0;
  // What cannot be read is simply not offered.
  for (const int64_t number : numbers) {
    const absl::StatusOr<VersionRecord> record = model.Record(number);
    if (!record.ok()) continue;
    std::vector<StoredFile> files = record->checkpoint;
    if (with_modules || files.empty()) files.push_back(record->module);
    files.insert(files.end(), record->assets.begin(), record->assets.end());
    uint64_t size = 0;
    for (const StoredFile& file : files) size += file.size;
    if (bits == 0) bits = ChunkBitsFor(size);
    for (const StoredFile& file : files) {
      // What a partial push made is nearly the same as its base, and not worth reading whole.
      if (file.sha256.empty() && number != numbers[0]) continue;
      if (!digests.insert(file.id()).second) continue;
      const absl::StatusOr<std::shared_ptr<const File>> indexed = Index(model, file, bits);
      if (!indexed.ok()) continue;
      offered_bytes += (*indexed)->keys.size();
      if (offered_bytes > kMaxOfferedBytes) return offered;
      offered.push_back(*indexed);
    }
  }
  return offered;
}

void ChunkIndex::Refresh(const Model& model) {
  {
    const absl::MutexLock lock(mutex_);
    if (std::ranges::count(known_, model.name(), &File::model) == 0) return;
  }
  FilesOf(model, /*with_modules=*/false);
}

absl::StatusOr<std::shared_ptr<const ChunkIndex::File>> ChunkIndex::Index(const Model& model,
                                                                          const StoredFile& file,
                                                                          int bits) {
  const std::string id = file.id();
  {
    const absl::MutexLock lock(mutex_);
    while (being_read_.contains(id)) read_.Wait(&mutex_);
    for (const std::shared_ptr<const File>& known : known_) {
      if (known->model == model.name() && known->id == id && known->bits == bits) return known;
    }
    being_read_.insert(id);
  }
  const absl::Cleanup done = [&] {
    const absl::MutexLock lock(mutex_);
    being_read_.erase(id);
    read_.SignalAll();
  };
  ABSL_ASSIGN_OR_RETURN(const auto bytes, model.files().stored().OpenToCopy(file));
  ABSL_ASSIGN_OR_RETURN(std::string keys, ChunkKeysOf(*bytes, bits, kMaxOfferedBytes));
  auto indexed = std::make_shared<const File>(File{model.name(), id, bits, std::move(keys)});
  const absl::MutexLock lock(mutex_);
  known_bytes_ += known_.emplace_back(indexed)->keys.size();
  for (; known_bytes_ > kMaxKnownBytes || known_.size() > kMaxKnownFiles; known_.pop_front())
    known_bytes_ -= known_.front()->keys.size();
  return indexed;
}

}  // namespace torchd
