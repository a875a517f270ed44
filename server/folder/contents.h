// What a model's folder, or an upload of one, holds.

#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/loading/draft.h"

namespace torchd {

// What a daemon does with its model folders.
enum class FolderRole : uint8_t {
  kEdits,   // each edit becomes a version, alongside the versions that are pushed
  kSeed,    // a folder gives a model its first version, and is ignored afterwards (--store)
  kMirror,  // a model serves what its folder holds, and nothing else (--read-only)
};

// A folder that is named after a version's number and holds that version's module.
struct NumberedModule {
  int64_t number = 0;
  std::string module_kind;
  absl::StatusOr<ModelFile> module = absl::UnknownError("it has not been read");
};

struct FolderContents : VersionParts {
  std::string folder;              // where a relative `source` starts
  std::vector<std::string> notes;  // settings in the files that have no effect
  bool is_asked_for = false;       // it was read for a person, and not for a poll
  bool module_is_newer = false;    // than the config.json beside it

  // The source that the model follows: the config's if it states one, and otherwise the policy's.
  SourceConfig follows;
  std::string followed_path;            // the checkpoint's path, if it came from that source
  std::optional<Followed> from_bucket;  // the same, if the source is in a bucket
  TakenCheckpoint taken;                // for the manifest, if the checkpoint was read from disk

  // For a Triton model: the numbered folders that are to answer, the newest first. `module` is then
  // the newest folder's.
  std::vector<NumberedModule> numbered;
  std::set<int64_t> folder_numbers;  // includes the folders that are not to answer
};

}  // namespace torchd
