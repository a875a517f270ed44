#include "server/check/zip_file.h"

#include <zip.h>

#include <fstream>
#include <memory>
#include <string>
#include <system_error>

#include "core/base/text.h"
#include "core/format/byte_source.h"
#include "core/format/expansion.h"

namespace torchd {
namespace {

namespace fs = std::filesystem;

constexpr zip_int64_t kMaxEntries = 100'000;

absl::Status Extract(zip_t* zip, const zip_stat_t& entry, const fs::path& path) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(zip, entry.index, 0),
                                                               zip_fclose);
  if (file == nullptr) return InvalidArgument(zip_strerror(zip));
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (entry.size >= fs::space(path.parent_path(), error).available) {
    return ResourceExhausted("there is no room for its ", HumanBytes(entry.size),
                             "; $TMPDIR says where to unpack");
  }
  std::ofstream out(path, std::ios::binary);
  std::string buffer(kChunkSize, '\0');
  for (uint64_t total = 0; out;) {
    const zip_int64_t count = zip_fread(file.get(), buffer.data(), buffer.size());
    if (count < 0) return InvalidArgument(zip_file_strerror(file.get()));
    total += count;
    if (total > entry.size) return InvalidArgument("it is larger than it says");
    if (count == 0) break;
    out.write(buffer.data(), count);
  }
  return out.flush() ? absl::OkStatus() : FileError("write", path);
}

}  // namespace

absl::Status Unzip(const fs::path& archive, const fs::path& folder) {
  ABSL_ASSIGN_OR_RETURN(const auto source, OpenFile(archive));
  Expansion expansion(source->size());
  const std::unique_ptr<zip_t, void (*)(zip_t*)> zip(zip_open(archive.c_str(), ZIP_RDONLY, nullptr),
                                                     zip_discard);
  if (zip == nullptr) return InvalidArgument("it is not a whole zip archive");
  const zip_int64_t count = zip_get_num_entries(zip.get(), 0);
  if (count > kMaxEntries) return InvalidArgument("it has more than ", kMaxEntries, " files");
  for (zip_int64_t index = 0; index < count; ++index) {
    zip_stat_t entry;
    if (zip_stat_index(zip.get(), index, 0, &entry) != 0)
      return InvalidArgument(zip_strerror(zip.get()));
    const std::string_view name = entry.name;
    ABSL_RETURN_IF_ERROR(CheckRelativeName(name));
    ABSL_RETURN_IF_ERROR(expansion.Add(entry.size));
    if (name.ends_with('/')) continue;
    ABSL_RETURN_IF_ERROR(Annotate(Extract(zip.get(), entry, folder / name), Quote(name)));
  }
  return absl::OkStatus();
}

}  // namespace torchd
