// Puts a new version together from files, before anything is loaded or committed.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/config/model_config.h"
#include "core/loading/stored_files.h"
#include "core/store/store.h"

namespace torchd {

class HeadStart;
class VersionFiles;

// REQUIRES: nothing more will be appended to `blob`.
absl::StatusOr<ModelFile> AsModelFile(std::shared_ptr<StagedBlob> blob);

// Empty if there are no files.
std::string DigestOf(std::span<const ModelFile> files);

// As DigestsByGroup, for files that are not stored yet.
std::map<std::string, std::string> DigestsByGroup(std::span<const ModelFile> assets);

// Everything that one version is made from.
struct VersionParts {
  std::string module_kind;
  ModelFile module;
  // An index comes before its shards. An adapter's files come last, and may be the only ones.
  std::vector<ModelFile> checkpoint;
  bool adapter_came_alone = false;  // from a source, and not from the folder that has the weights
  std::vector<ModelFile> assets;
  std::vector<ModelFile> source_assets;  // beside a source's checkpoint; they replace `assets`
  ModelConfig config;
  std::string config_digest;  // of the files that `config` was read from
  // What the config.json beside the module, and beside the checkpoint, says about the model (see
  // CheckDescription). Empty if there is none.
  std::string module_description;
  std::string checkpoint_description;
};

// The result of PEFT's merge_and_unload() is often saved beside the adapter, which must then not be
// applied again.
enum class MergeCheck : uint8_t {
  kNone,            // someone chose to put the adapter on these weights
  kRefuseIfMerged,  // a trainer saved the adapter after the weights, which a config makes its base
  kRefuseIfUnsure,  // the weights may have been saved from the adapter
};

// A version that may not be in the store yet. What is new in it has to be checked when it loads.
struct Draft {
  VersionRecord record;    // has no fit until its checkpoint has been fitted to its module
  StagedBlobs blobs;       // the bytes that the store lacks
  bool is_stored = false;  // nothing is new, so the version must run exactly as its record says
  bool has_new_module = false;
  bool has_new_weights = false;
  bool has_new_adapter = false;
  MergeCheck merge_check = MergeCheck::kNone;
  StatedRules stated;       // the policy rules that its new config states
  FitOptions asked;         // the options that the push adds to the config's `checkpoint` options
  std::string description;  // from the folder of its new weights; see CheckDescription
  // The earlier version whose weights the draft reuses, if that version had another module.
  std::optional<VersionRecord> weights_from;
  std::shared_ptr<HeadStart> head_start;  // of the upload that its checkpoint is; may be null
  std::vector<std::string> notes;         // for whoever made the change
  std::string advice;                     // added to the error if the draft is refused as it loads

  // Those of `blobs` that the record names.
  std::vector<StagedBlob*> BlobsToStore() const;
};

// Makes files part of a draft, and stages the bytes that the model's versions lack. Not
// thread-safe.
class Drafter {
 public:
  // `manifest` has the versions whose bytes may be shared. REQUIRES: the arguments outlive this.
  Drafter(const VersionFiles& files, const Manifest& manifest, Draft& draft);

  // A new module drops the draft's checkpoint and assets, so apply a module first.
  absl::Status ApplyModule(const VersionParts& parts);
  // An adapter that comes alone is put on the draft's weights, in place of any other adapter.
  // `description` is that of the files' folder. Whole weights for a built-in module bring it along
  // as their module, if they need another one.
  absl::Status ApplyCheckpoint(std::span<const ModelFile> files, const std::string& description);
  // Replaces each group of the draft's assets that `files` has a member of. Apply them after a
  // checkpoint, which drops the assets that came with an earlier adapter.
  absl::Status ApplyAssets(std::span<const ModelFile> files);
  void DropAssets(std::string_view group);
  // A built-in module batches unless the config says otherwise, so apply the module first.
  absl::Status ApplyConfig(ModelConfig config);
  // Applies the checkpoint and its description. Does nothing if `parts` has no checkpoint.
  absl::Status ApplyWeights(const VersionParts& parts);
  absl::Status ApplyAllParts(const VersionParts& parts);

  // Also shares the bytes of this stored version.
  void ShareWith(int64_t number) { sharing_.insert(sharing_.begin(), number); }

 private:
  absl::StatusOr<StoredFile> Add(const ModelFile& file);
  // The module's config.json; empty if it is not an eager module, or cannot be read.
  std::string EagerConfig() const;

  const VersionFiles& files_;
  Draft& draft_;
  std::vector<int64_t> sharing_;  // the likeliest version first; emptied once they are indexed
  ExtentIndex index_;
};

}  // namespace torchd
