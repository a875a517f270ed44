#include "core/checkpoint/zip_archive.h"

#include <zip.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/format/checksum.h"

namespace torchd {
namespace {

using ZipMember = std::unique_ptr<zip_file_t, int (*)(zip_file_t*)>;

bool HasCrc(const absl::StatusOr<SharedBytes>& bytes, uint32_t expected) {
  uint32_t crc = 0;
  const auto add = [&](std::string_view chunk) {
    crc = Crc32Of(chunk, crc);
    return absl::OkStatus();
  };
  return bytes.ok() && ForEachChunk(**bytes, add).ok() && crc == expected;
}

}  // namespace

// The callback source through which libzip reads the file.
class ZipArchive::Cursor {
 public:
  explicit Cursor(const ByteSource& file) : file_(file) {}

  uint64_t position() const { return position_; }

  // Returns the file's own read error if there was one, or else libzip's error.
  absl::Status Failure(zip_error_t* error) {
    if (!failure_.ok()) return std::exchange(failure_, absl::OkStatus());
    if (const int code = zip_error_code_zip(error);
        code == ZIP_ER_COMPNOTSUPP || code == ZIP_ER_ENCRNOTSUPP || code == ZIP_ER_NOPASSWD) {
      return InvalidArgument(
          "the archive is encrypted or has a rare compression; zip it again with the defaults");
    }
    return InvalidArgument("the archive is damaged: ", zip_error_strerror(error));
  }

  static zip_int64_t Serve(void* state, void* data, zip_uint64_t size, zip_source_cmd_t command) {
    Cursor& self = *static_cast<Cursor*>(state);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_STAT:
        static_cast<zip_stat_t*>(data)->size = self.file_.size();
        static_cast<zip_stat_t*>(data)->valid |= ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      case ZIP_SOURCE_READ:
        return self.Read({static_cast<char*>(data), size});
      case ZIP_SOURCE_SEEK:
        return self.Seek(data, size);
      case ZIP_SOURCE_TELL:
        return static_cast<zip_int64_t>(self.position_);
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&self.error_, data, size);
      default:
        return 0;
    }
  }

 private:
  zip_int64_t Read(std::span<char> out) {
    out = out.first(std::min<uint64_t>(out.size(), file_.size() - position_));
    failure_ = file_.ReadAt(position_, out);
    if (!failure_.ok()) {
      zip_error_set(&error_, ZIP_ER_READ, 0);
      return -1;
    }
    position_ += out.size();
    return std::ssize(out);
  }

  zip_int64_t Seek(void* arguments, zip_uint64_t size) {
    const zip_int64_t offset =
        zip_source_seek_compute_offset(position_, file_.size(), arguments, size, &error_);
    if (offset < 0) return -1;
    position_ = offset;
    return 0;
  }

  const ByteSource& file_;
  uint64_t position_ = 0;
  zip_error_t error_{};
  absl::Status failure_;
};

ZipArchive::ZipArchive(SharedBytes file)
    : file_(std::move(file)),
      cursor_(std::make_unique<Cursor>(*file_)),
      expansion_(file_->size()) {}

ZipArchive::~ZipArchive() { zip_discard(zip_); }

absl::StatusOr<std::shared_ptr<ZipArchive>> ZipArchive::Open(SharedBytes file) {
  std::shared_ptr<ZipArchive> archive(new ZipArchive(std::move(file)));
  const absl::MutexLock lock(archive->mutex_);
  zip_error_t error{};
  zip_source_t* source = zip_source_function_create(Cursor::Serve, archive->cursor_.get(), &error);
  archive->zip_ = zip_open_from_source(source, ZIP_RDONLY, &error);
  if (archive->zip_ != nullptr) return archive;
  zip_source_free(source);
  absl::Status failure = archive->cursor_->Failure(&error);
  zip_error_fini(&error);
  return failure;
}

absl::StatusOr<uint64_t> ZipArchive::UnpackedSize() {
  const absl::MutexLock lock(mutex_);
  Expansion expansion(file_->size());
  uint64_t total = 0;
  zip_stat_t entry;
  for (uint64_t index = 0; zip_stat_index(zip_, index, 0, &entry) == 0; ++index) {
    ABSL_RETURN_IF_ERROR(expansion.Add(entry.size));
    total += entry.size;
  }
  return total;
}

absl::StatusOr<SharedBytes> ZipArchive::Member(const std::string& name) {
  const absl::MutexLock lock(mutex_);
  const char* first = zip_get_name(zip_, 0, 0);
  const std::string_view folder = first != nullptr ? first : "";
  const std::string path = absl::StrCat(folder.substr(0, folder.find('/')), "/", name);
  zip_stat_t entry;
  if (zip_stat(zip_, path.c_str(), 0, &entry) != 0)
    return InvalidArgument("the archive lacks ", Quote(name));
  if (entry.size == 0) return StringSource("");
  if (entry.comp_method == ZIP_CM_STORE) return InPlace(entry.index);
  // torch.save compresses nothing, but people repack its archives.
  ABSL_RETURN_IF_ERROR(expansion_.Add(entry.size));
  return Deferred(entry.size, [self = shared_from_this(), index = entry.index, size = entry.size] {
    return self->Inflate(index, size);
  });
}

std::vector<std::string> ZipArchive::MemberNames() {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> names;
  zip_stat_t entry;
  for (uint64_t index = 0; zip_stat_index(zip_, index, 0, &entry) == 0; ++index) {
    const std::string_view path = entry.name;
    if (!path.ends_with('/')) names.emplace_back(path.substr(path.find('/') + 1));
  }
  return names;
}

std::vector<SharedBytes> ZipArchive::UncompressedMembers() {
  const absl::MutexLock lock(mutex_);
  std::vector<SharedBytes> members;
  zip_stat_t entry;
  for (uint64_t index = 0; zip_stat_index(zip_, index, 0, &entry) == 0; ++index) {
    if (entry.size == 0 || entry.comp_method != ZIP_CM_STORE) continue;
    if (auto member = InPlace(index); member.ok()) members.push_back(*std::move(member));
  }
  return members;
}

absl::Status ZipArchive::CheckMembers() {
  const absl::MutexLock lock(mutex_);
  Expansion expansion(file_->size());
  std::string buffer(kChunkSize, '\0');
  zip_stat_t entry;
  for (uint64_t index = 0; zip_stat_index(zip_, index, 0, &entry) == 0; ++index) {
    // torch.serialization.set_crc32_options(False) leaves 0. A member that expands too far is
    // refused if it is ever needed.
    if (entry.crc == 0 || (entry.comp_method != ZIP_CM_STORE && !expansion.Add(entry.size).ok()))
      continue;
    // libzip's own check is ten times slower, so it is left to say what is wrong.
    if (entry.comp_method == ZIP_CM_STORE && HasCrc(InPlace(index), entry.crc)) continue;
    const ZipMember member(zip_fopen_index(zip_, index, 0), zip_fclose);
    if (member == nullptr) return cursor_->Failure(zip_get_error(zip_));
    zip_int64_t count = 1;
    for (uint64_t total = 0; count > 0 && total <= entry.size; total += count)
      count = zip_fread(member.get(), buffer.data(), buffer.size());
    if (count < 0)
      return Annotate(cursor_->Failure(zip_file_get_error(member.get())), Quote(entry.name));
  }
  return absl::OkStatus();
}

// libzip does not report a member's offset, but never reads ahead, so reading one byte reveals it.
absl::StatusOr<SharedBytes> ZipArchive::InPlace(uint64_t index) {
  const ZipMember member(zip_fopen_index(zip_, index, 0), zip_fclose);
  if (member == nullptr) return cursor_->Failure(zip_get_error(zip_));
  if (char first = 0; zip_fread(member.get(), &first, 1) != 1)
    return cursor_->Failure(zip_file_get_error(member.get()));
  zip_stat_t entry;
  zip_stat_index(zip_, index, 0, &entry);
  const uint64_t offset = cursor_->position() - 1;
  if (CheckRange(*file_, offset, entry.size).ok()) return Slice(file_, offset, entry.size);
  return InvalidArgument("the archive ends inside ", Quote(entry.name));
}

absl::StatusOr<std::string> ZipArchive::Inflate(uint64_t index, uint64_t size) {
  const absl::MutexLock lock(mutex_);
  const ZipMember member(zip_fopen_index(zip_, index, 0), zip_fclose);
  if (member == nullptr) return cursor_->Failure(zip_get_error(zip_));
  // libzip verifies the CRC only when a read reaches the end, so read one byte past it.
  std::string bytes(size, '\0');
  char beyond = 0;
  const zip_int64_t count = zip_fread(member.get(), bytes.data(), size);
  const zip_int64_t more = zip_fread(member.get(), &beyond, 1);
  if (count < 0 || more < 0) return cursor_->Failure(zip_file_get_error(member.get()));
  if (std::cmp_equal(count, size) && more == 0) return bytes;
  return InvalidArgument("the archive is damaged: a member is not of the size it gives");
}

}  // namespace torchd
