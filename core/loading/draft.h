// Puts a new version together from files, before anything is loaded or committed.

#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/config/model_config.h"
#include "core/store/store.h"

namespace torchd {

// A file from a model's folder, an upload or a bucket.
struct ModelFile {
  std::string name;
  std::string sha256;  // may be empty, if the bytes cannot change
  SharedBytes bytes;
  std::optional<absl::Time> modified;
  std::shared_ptr<StagedBlob> staged;  // set if the store has the bytes already, as for an upload
};

// REQUIRES: nothing more will be appended to `blob`.
absl::StatusOr<ModelFile> AsModelFile(std::shared_ptr<StagedBlob> blob);

// Empty if there are no files.
std::string DigestOf(std::span<const ModelFile> files);

// Everything that one version is made from.
struct VersionParts {
  std::string module_kind;
  ModelFile module;
  std::vector<ModelFile> checkpoint;  // an index comes before its shards
  ModelConfig config;
  std::string config_digest;  // of the files that `config` was read from
  // What the config.json beside the module, and beside the checkpoint, says about the model (see
  // CheckDescription). Empty if there is none.
  std::string module_description;
  std::string checkpoint_description;
};

// A version that may not be in the store yet. What is new in it has to be checked when it loads.
struct Draft {
  VersionRecord record;  // has no fit until its checkpoint has been fitted to its module
  std::vector<std::shared_ptr<StagedBlob>> blobs;  // the files that the store lacks
  bool is_stored = false;  // nothing is new, so the version must run exactly as its record says
  bool has_new_module = false;
  bool has_new_weights = false;
  StatedRules stated;       // the policy rules that its new config states
  FitOptions asked;         // the options that the push adds to the config's `checkpoint` options
  std::string description;  // from the folder of its new weights; see CheckDescription
  // The earlier version whose weights the draft reuses, if that version had another module.
  std::optional<VersionRecord> weights_from;
  std::string advice;  // added to the error if the draft is refused as it loads
};

// Each of these copies files into the store's staging area and makes them part of `draft`.
// A new module drops the draft's checkpoint, so apply a module first.
absl::Status ApplyModule(const VersionParts& parts, Store& store, Draft& draft);
absl::Status ApplyCheckpoint(std::span<const ModelFile> files, Store& store, Draft& draft);
absl::Status ApplyConfig(const ModelConfig& config, Store& store, Draft& draft);
// Applies the checkpoint and its description. Does nothing if `parts` has no checkpoint.
absl::Status ApplyWeights(const VersionParts& parts, Store& store, Draft& draft);
absl::Status ApplyAllParts(const VersionParts& parts, Store& store, Draft& draft);

}  // namespace torchd
