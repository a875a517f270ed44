#include "core/store/store.h"

#include <utility>

#include "absl/strings/match.h"

#include "core/base/text.h"
#include "core/tensor/side_by_side.h"

namespace torchd {

absl::Status StagedBlob::Append(std::string_view bytes) {
  file_.size += bytes.size();
  if (!is_hashing_ || bytes.size() < kChunkSize / 2) {
    if (is_hashing_) hash_.Update(bytes);
    return Write(bytes);
  }
  absl::Status written;
  RunSideBySide([&] { written = Write(bytes); }, [&] { hash_.Update(bytes); });
  return written;
}

const StoredFile& StagedBlob::Finish() {
  if (is_hashing_) file_.sha256 = TakeHash().Finish();
  return file_;
}

absl::StatusOr<VersionRecord> Store::ReadVersion(std::string_view model, int64_t number) {
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, ReadRecord(model, number));
  ABSL_ASSIGN_OR_RETURN(const auto manifest, KnownManifest(model));
  return WithAppliedConfig(std::move(record), *manifest);
}

absl::StatusOr<uint64_t> Store::SizeOfBlob(std::string_view model, const std::string& blob) {
  ABSL_ASSIGN_OR_RETURN(const auto bytes, OpenBlob(model, blob));
  return bytes->size();
}

absl::Status CheckModelName(std::string_view name) {
  if (name.empty() || name.size() > 200 || name[0] == '.' || absl::StrContains(name, '/') ||
      Printable(name) != name) {
    return InvalidArgument(Quote(name),
                           " cannot name a model; a name is 1 to 200 bytes of printable ",
                           "UTF-8, with no '/' and no '.' at the start");
  }
  return absl::OkStatus();
}

}  // namespace torchd
