// A disk that fails on cue, and knows what a crash would leave of it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/store/file_system.h"

namespace torchd::test {

enum class DiskFault : uint8_t {
  kError,      // the one call fails, and does nothing
  kLateError,  // it fails, though it has done its work, or half of a write
  kFullDisk,   // from then on, nothing can be created or written
  kPowerCut,   // from then on, every call fails
};

// Of what was not synced.
enum class Loss : uint8_t { kNothing, kContents, kAllButRemovals, kAll };

// The real file system under `root`, which must be empty. For one thread at a time.
class FaultyFiles final : public FileSystem {
 public:
  explicit FaultyFiles(Path root) : root_(std::move(root)) {}

  // Forgets the calls so far, and has the one with this index from now meet the fault; -1 for none.
  void FailCall(int index, DiskFault fault = DiskFault::kError);

  // Like "sync manifest.json.new".
  const std::vector<std::string>& calls() const { return calls_; }

  // Writes into `folder` what a crash would leave now.
  void Salvage(const Path& folder, Loss loss) const;

  absl::StatusOr<std::unique_ptr<WritableFile>> OpenForWriting(const Path& path,
                                                               Mode mode) override;
  absl::StatusOr<std::unique_ptr<ByteSource>> OpenForReading(const Path& path) override;
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status Remove(const Path& path) override;
  absl::Status CreateFolders(const Path& path) override;
  absl::Status SyncFolder(const Path& path) override;
  absl::StatusOr<std::vector<std::string>> List(const Path& folder) override;

 private:
  class File;

  struct Inode {
    bool is_folder = false;
    std::string written;
    std::string synced;
  };
  using Names = std::map<Path, std::shared_ptr<Inode>>;

  // Notes the call, and does `work` unless the fault prevents it.
  absl::Status Attempt(const std::string& action, const Path& path,
                       absl::FunctionRef<absl::Status(bool is_failing)> work);

  const Path root_;
  Names live_;
  Names synced_;
  std::vector<std::string> calls_;
  int failing_ = -1;
  DiskFault fault_ = DiskFault::kError;
};

}  // namespace torchd::test
