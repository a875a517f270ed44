// What a model folder or an upload holds, and what of it is new.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/config/model_config.h"
#include "core/format/byte_source.h"
#include "core/loading/loader.h"
#include "core/store/store.h"

namespace torchd {

struct ModelFile {
  std::string name;
  std::string sha256;  // may be empty, if the bytes cannot change
  SharedBytes bytes;
  std::optional<absl::Time> modified;
  std::shared_ptr<StagedBlob> staged;  // set if it was uploaded, and so needs no copying
};

// REQUIRES: nothing more is to be appended to `blob`.
absl::StatusOr<ModelFile> AsModelFile(std::shared_ptr<StagedBlob> blob);

// Empty if there are no files.
std::string DigestOf(std::span<const ModelFile> files);

// A folder that holds one version's module, and has its number for a name.
struct NumberedModule {
  int64_t number = 0;
  std::string module_kind;
  absl::StatusOr<ModelFile> module = absl::UnknownError("it has not been read");
};

struct FolderContents {
  std::string module_kind;
  ModelFile module;
  std::vector<ModelFile> checkpoint;    // an index comes before its shards
  std::string followed_path;            // the checkpoint's, if config.source led to it
  std::optional<Followed> from_bucket;  // the checkpoint, if it came from a source there
  // See CheckDescription. Each is empty if there is none.
  std::string module_description;  // from beside a module that is not eager
  std::string checkpoint_description;
  bool module_is_newer = false;  // than the config.json beside it
  bool is_asked_for = false;     // by a person, and not by a poll
  ModelConfig config;
  SourceConfig follows;       // the config's, if it states one, and else the model's
  std::string folder;         // where its relative path starts
  std::string config_digest;  // of the files that `config` was read from

  // The numbered folders that are to answer, if the model has such. `module` is that of the first,
  // which is the newest.
  std::vector<NumberedModule> numbered;
  std::set<int64_t> folder_numbers;  // also of those that are not to answer

  std::vector<std::string> notes;  // what the files ask for in vain
};

// Whether that very module once became the folder's version; and whether that is still there.
bool WasTaken(const Manifest& manifest, const NumberedModule& folder);
bool IsStored(const Manifest& manifest, const NumberedModule& folder);

// A trainer's checkpoints are in natural order, and its final weights lie in the folder that holds
// them.
bool IsEarlier(const std::string& path, const std::string& other);

// Whether to take `offered` would be to go back in the run that `last` came from. `written` is when
// it was, and `folder` is where relative paths start.
bool GoesBackwards(const Followed& offered, absl::Time written, const Followed& last,
                   const std::string& folder = "");

// Lays over `draft` the parts of `source` that changed since `manifest` saw them, and notes that it
// has now. A checkpoint that is gone is no change, since savers delete the old file before they
// write the new one; nor is one that goes backwards. A changed module brings the folder's weights
// with it, unless the model follows a trainer that has written nothing new.
absl::Status ApplyChangedParts(const FolderContents& source, Manifest& manifest, Store& store,
                               Draft& draft);

absl::Status ApplyModule(const std::string& kind, const ModelFile& module, Store& store,
                         Draft& draft);
absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft);
absl::Status ApplyCheckpoint(std::span<const ModelFile> files, Store& store, Draft& draft);

}  // namespace torchd
