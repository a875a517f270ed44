// Changes one model to match its folder.

#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/serving/model.h"
#include "server/folder/contents.h"

namespace torchd {

// `contents` below is what was read from the folder, or the reason why it could not be read.
// Calls to Sync and Load must not overlap; the other methods are thread-safe.
class FolderSync {
 public:
  using Contents = absl::StatusOr<FolderContents>;

  FolderSync(Model& model, FolderRole role) : model_(model), role_(role) {}

  // Whether Sync would leave the model alone; with `asked`, whether Load would.
  bool Ignores(const Manifest& manifest, const Contents& contents, bool asked = false) const;

  // Takes in what has changed in the folder, or makes the failure the model's problem. Leaves an
  // unloaded model alone, and a deleted model too unless the folder's module has changed.
  absl::Status Sync(const Contents& contents);

  // A person's request to load the model, with its folder's changes. `config` takes the place of
  // the folder's. Either may be null. Unlike Sync, this tries files that were refused before.
  absl::StatusOr<ChangeResult> Load(const Contents* contents, const ModelConfig* config,
                                    const ChangeOptions& options);

  // Deletes the model, so that only a change to its folder's module brings it back. `module` is the
  // digest of that module: empty if there is no folder, and nothing if the folder is unreadable.
  absl::StatusOr<ChangeResult> Delete(const std::optional<std::string>& module,
                                      const ChangeOptions& options) const;

  // Notes that the folder has gone, so that any folder which appears brings a deleted model back.
  // A mirror's model is deleted.
  absl::Status ForgetFolder() const;

 private:
  struct NumberedOutcome {
    absl::Status newest;  // of the folder that is to be current
    std::string problem;  // with the first folder that failed
  };

  void Examine(const FolderContents& contents);
  NumberedOutcome TakeNumberedFolders(const FolderContents& contents, bool asked,
                                      const ChangeOptions& options);

  Model& model_;
  const FolderRole role_;
  VersionFiles::ModuleOrigin origin_;
  // Until this time, a new config.json replaces the origin's settings.
  absl::Time origin_open_until_ = absl::InfinitePast();
};

}  // namespace torchd
