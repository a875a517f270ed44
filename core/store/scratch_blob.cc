#include "core/store/scratch_blob.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"

namespace torchd {
namespace {

// A file error here is the daemon's fault, so the status code must not blame the caller.
absl::Status ScratchError(const absl::Status& status) {
  if (status.ok()) return status;
  return {absl::IsResourceExhausted(status) ? status.code() : absl::StatusCode::kInternal,
          absl::StrCat("in $TMPDIR: ", status.message())};
}

class ScratchBlob final : public StagedBlob {
 public:
  ScratchBlob(int descriptor, std::filesystem::path folder, std::string name)
      : StagedBlob(std::move(name)), descriptor_(descriptor), folder_(std::move(folder)) {}
  ~ScratchBlob() override { close(descriptor_); }

  absl::StatusOr<std::unique_ptr<ByteSource>> Open() const override {
    const int copy = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return ScratchError(FileError("open a file in", folder_));
    return DescriptorSource(copy, size(), folder_);
  }

 private:
  absl::Status Write(std::string_view bytes) override {
    return ScratchError(WriteFully(descriptor_, bytes, folder_));
  }

  const int descriptor_;
  const std::filesystem::path folder_;
};

int OpenNameless(const std::filesystem::path& folder) {
  std::string path = folder / "torchd-XXXXXX";
  const int named = mkostemp(path.data(), O_CLOEXEC);
  if (named < 0) return memfd_create("torchd-scratch", MFD_CLOEXEC);
  unlink(path.c_str());
  return named;
}

}  // namespace

absl::StatusOr<std::unique_ptr<StagedBlob>> StageInScratch(std::string name) {
  const char* given = std::getenv("TMPDIR");
  std::filesystem::path folder = given != nullptr && *given != '\0' ? given : "/tmp";
  const int descriptor = OpenNameless(folder);
  if (descriptor < 0) return ScratchError(FileError("create a file in", folder));
  return std::make_unique<ScratchBlob>(descriptor, std::move(folder), std::move(name));
}

}  // namespace torchd
