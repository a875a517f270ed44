// What the store keeps about a model. These structs also define the store's JSON: each member's
// name is its key, except that NumberedFolders::promoted is stored as "followed", and
// AutoRollbackConfig::period as "period_ns". A manifest also has a "format" key, which is
// kStoreFormat. Manifests and version records hold their own digest under "sha256".
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/checkpoint/fit.h"
#include "core/format/safetensors.h"

namespace torchd {

inline constexpr int kStoreFormat = 2;

// A range of a blob. A blob is immutable, and is named by its SHA-256.
struct Extent {
  std::string blob;
  uint64_t offset = 0;
  uint64_t size = 0;
  uint64_t checksum = 0;  // see ChecksumOf

  bool operator==(const Extent&) const = default;
};

struct StoredFile {
  // The SHA-256 if the record has it, and otherwise a digest of the extents.
  std::string id() const;
  std::set<std::string> blobs() const;

  std::string name;
  std::string sha256;  // empty if a partial push composed the file; see Manifest::digests
  uint64_t size = 0;
  // The file's bytes, in order. If there are none, the file is the blob `sha256`. They are stored
  // as "blobs", a list of names, and "extents", each "INDEX_IN_BLOBS OFFSET SIZE HEX_CHECKSUM".
  std::vector<Extent> extents;

  bool operator==(const StoredFile&) const = default;
};

// Identifies a checkpoint. For one file, its SHA-256. For several, the SHA-256 of what sha256sum
// prints for them in order of name.
std::string DigestOf(std::vector<StoredFile> files);

// Records hold times as RFC 3339 text. TimeIn gives the infinite future for any other text.
std::string TimeAsText(absl::Time time);
absl::Time TimeIn(const std::string& text);

// The precision in which a version passed its checks, which may be higher than its config asks.
// Stored as the bare name if that is all there is.
struct PrecisionChoice {
  std::string name;  // empty in format 1
  // The precisions of the layers that stay wider for the sake of accuracy, by Blueprint::NameOf.
  std::map<std::string, std::string> wide_layers;
  std::string accuracy;  // as it was measured, in words
  bool had_bf16 = true;  // whether the CPU that judged it had BF16, which int8 uses for attention

  bool operator==(const PrecisionChoice&) const = default;
};

// Immutable once committed.
struct VersionRecord {
  int64_t number = 0;
  std::string created;
  std::string origin;  // "folder", "push", "create", "load", or "source" (from a bucket)
  std::string message;
  std::string module_kind;  // see core/loading/module_kinds.h
  // An eager module is a config.json. Its folder's modules.json, and the configs named there, are
  // stored inside it as `sentence_transformers_modules`, and any `truncate_dim` as
  // `sentence_transformers_truncate_dim`.
  StoredFile module;
  // A ModelConfig as JSON, with its samples and every default spelled out. `max_request_size`,
  // `max_run_memory`, `max_run_time_ns`, `allow_train_mode`, `allow_unchecked_inputs` and
  // `declared` (the tensors of a config.pbtxt) are present only if set.
  StoredFile config;
  // One file, or an index and its shards. Empty if the weights are the module's own.
  std::vector<StoredFile> checkpoint;
  // A LoRA adapter's config and weights, which apply on top of all of the above. May be empty.
  std::vector<StoredFile> adapter;
  int64_t base = 0;  // the version that the adapter was put on; 0 if it came with its own weights
  std::vector<StoredFile> assets;  // see core/format/assets.h; in order of name
  std::string weights_time;        // when the weights' files were last written, or else pushed
  // `key` is the nested dict that was read, `sources` maps the module's tensor names to the names
  // in that dict, and `notes` lists the allowances that were made.
  Fit fit;
  Metadata metadata;                         // the checkpoint's
  std::map<std::string, std::string> kinds;  // the checkpoint's, by the module's tensor names
  // The tensors that hold an infinity. They may hold one in the next checkpoint too.
  std::vector<std::string> infinite_tensors;
  bool allows_non_finite = false;  // the version was pushed with --allow-non-finite
  PrecisionChoice precision;
  // Settings from the config.json beside a TorchScript file or a package.
  std::map<std::string, std::string> exported_from;

  // Pointers into this record.
  std::vector<const StoredFile*> files() const;
  std::set<std::string> blobs() const;
  // The files that brought the weights, which a download gives back. Empty for the module's own.
  std::vector<StoredFile> weight_files() const;
  // The digest that users see. Empty while one of those files lacks its SHA-256.
  std::string digest() const;
  // Identifies the weights, with any adapter.
  std::string weights_id() const;
  // Identifies the assets, with their names. Empty if there are none.
  std::string assets_id() const;
};

// The digests of a model folder's parts.
struct FolderDigests {
  std::string module;
  std::string config;
  std::string checkpoint;
  // By AssetGroupOf. Absent from a manifest that was written before versions had assets, and not
  // stored then.
  std::optional<std::map<std::string, std::string>> assets;

  bool operator==(const FolderDigests&) const = default;
};

// The last whole checkpoint that was read from the model's folder or its source on disk. With it, a
// restart can tell which shards have been rewritten since.
struct TakenCheckpoint {
  std::string followed_path;                   // empty for the folder's own checkpoint
  std::map<std::string, std::string> digests;  // by file name
  std::map<std::string, std::string> writes;   // by file name; changes when the file is written
  std::string time;  // when the files were taken; only if format 1 took them, as it has no `writes`

  bool operator==(const TakenCheckpoint&) const = default;
};

// A config digest that no folder has, so that the folder's config counts as changed.
inline constexpr const char* kUnappliedConfig = "unapplied";

FolderDigests PartsOf(const VersionRecord& record);
// A digest for each group of these assets.
std::map<std::string, std::string> DigestsByGroup(const std::vector<StoredFile>& assets);

// The newest checkpoint that was taken from a config's `source`.
struct Followed {
  std::string pattern;  // the source's path
  std::string path;
  std::string time;  // when the checkpoint was taken; in a bucket, when it was written

  // Only for a source in a bucket.
  std::string stamp;                 // from the ETags of the checkpoint's files
  std::string marker;                // changes when the checkpoint's marker is written again
  std::vector<std::string> refused;  // keys of newer checkpoints, which no member need try again
  std::string refusal;               // why the newest checkpoint was refused

  bool operator==(const Followed&) const = default;
};

// A version, and its part of the traffic.
struct Share {
  int64_t version = 0;
  double percent = 0;

  bool operator==(const Share&) const = default;
};

// Zero is no limit.
struct Retention {
  int64_t max_versions = 20;
  int64_t max_age_ms = 0;

  bool operator==(const Retention&) const = default;
};

struct AutoRollbackConfig {
  bool enabled = false;
  double max_failure_rate = 0.05;
  int64_t min_requests = 20;
  absl::Duration period = absl::Minutes(10);

  bool operator==(const AutoRollbackConfig&) const = default;
};

struct SourceConfig {
  bool is_in_bucket() const { return path.starts_with("s3://"); }

  std::string path;  // a glob or a folder; empty if the model follows nothing
  std::string marker;

  bool operator==(const SourceConfig&) const = default;
};

// The model's rules for its versions. They do not depend on which version is current: each rule
// comes from the last config that stated it.
struct Policy {
  Retention retention;
  AutoRollbackConfig auto_rollback;
  SourceConfig source;
  StoredFile gates;  // the stored config that has the gates; its digest is empty if there are none

  bool operator==(const Policy&) const = default;
};

// A change that had a request id, kept so that a retry gets the original answer.
struct RecentRequest {
  std::string id;
  std::string action;
  int64_t version = 0;
  int64_t previous = 0;
  bool staged = false;
  std::string upload;     // the digest of the uploaded files
  std::string arguments;  // a digest of the other arguments; empty in format 1

  bool operator==(const RecentRequest&) const = default;
};

struct AppliedConfig {
  std::string source;  // the digest of the files that the config was read from
  StoredFile file;
  PrecisionChoice precision;

  bool operator==(const AppliedConfig&) const = default;
};

// For a model whose folder has a numbered folder for each version.
struct NumberedFolders {
  // The module's digest, for each folder that became a version.
  std::map<int64_t, std::string> taken;
  std::vector<int64_t> offered;   // the versions that Triton's version_policy chooses, in order
  std::vector<int64_t> promoted;  // the versions made current for being the highest, in order
  // The first and last of each run of unused numbers.
  std::vector<std::pair<int64_t, int64_t>> gaps;

  // Configs that replace those in the versions' records. The folders fix the version numbers, so a
  // config edit cannot make a new version.
  std::map<int64_t, AppliedConfig> configs;

  bool operator==(const NumberedFolders&) const = default;
};

// A range of a blob that records name, and where its bytes are now.
struct Move {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::string to;  // a blob in the store
  uint64_t at = 0;

  bool operator==(const Move&) const = default;
};

// By the blob that records name. Its moves are in order of offset, do not overlap, and cover all of
// its ranges that are in use.
using Moves = std::map<std::string, std::vector<Move>>;

// Everything about a model that can change. Version 0 means none.
struct Manifest {
  int64_t generation = 0;  // 0 until the first commit, and rises by one with each
  int64_t next_version = 1;
  std::vector<int64_t> versions;     // the versions that exist
  std::vector<int64_t> activations;  // the rollback stack, with the current version last
  std::vector<int64_t> warm;    // earlier versions kept in memory, the most recently current first
  std::vector<int64_t> staged;  // staged on request, and never current since
  std::vector<int64_t> withheld;          // staged by a hold, and never current since
  std::map<std::string, int64_t> labels;  // each label's version
  Share canary;
  Share shadow;
  std::string activated;          // when the current version was activated; empty if by a rollback
  std::vector<int64_t> unproven;  // the activations that have not passed their trial
  Policy policy;
  // Not stored. If true, `taken` and every rule but retention are yet to be read from versions.
  bool is_format_1 = false;
  bool loaded = true;    // false after `unload`
  bool deleted = false;  // true after `delete`; only the numbering and past requests are kept
  bool held = false;     // true after `rollback`
  // The version that `resume` would activate: the newest that the hold kept back.
  int64_t pending = 0;
  FolderDigests seen;  // the model folder's parts, as last taken
  TakenCheckpoint taken;
  Followed followed;
  // The model folder's digests, when a version made from it failed on a recent request.
  FolderDigests refused;
  std::string refusal;  // why `refused` was refused; empty if nothing was
  std::vector<RecentRequest> recent_requests;
  NumberedFolders folders;
  std::map<int64_t, int64_t> bases;  // VersionRecord::base, for each version that has one
  // The SHA-256 of a version's checkpoint, where its record lacks one and it is known by now.
  std::map<int64_t, std::string> digests;
  Moves moves;  // left by compaction

  int64_t current() const { return activations.empty() ? 0 : activations.back(); }
  int64_t rollback_target() const { return activations.size() < 2 ? 0 : activations.rbegin()[1]; }
  bool operator==(const Manifest&) const = default;
};

// The blobs that the store must hold for `blobs`, which records name.
std::set<std::string> BlobsHolding(const std::set<std::string>& blobs, const Moves& moves);
// The same for a whole model, whose versions' records name `blobs`.
std::set<std::string> BlobsToKeep(const std::set<std::string>& blobs, const Manifest& manifest);

// `record`, with any config that the manifest has put in place of its own.
VersionRecord WithAppliedConfig(VersionRecord record, const Manifest& manifest);

// Has the fields of v1::Event, with `current` for `current_version`, plus `generation`.
struct Event {
  std::string model;
  int64_t generation = 0;  // of the commit; 0 for a refusal, which is not stored
  std::string time;
  std::string action;
  int64_t version = 0;
  int64_t current = 0;
  std::string detail;  // what happened, in words
  std::string message;
  std::string request_id;
  std::string author;  // empty, and not stored, if nobody asked for the change
};

template <typename Item>
void KeepLast(size_t count, std::vector<Item>& items) {
  if (items.size() > count) items.erase(items.begin(), items.end() - static_cast<ptrdiff_t>(count));
}

std::string ToJson(const VersionRecord& record);
std::string ToJson(const Manifest& manifest);
std::string ToJson(const Event& event);  // one line

absl::StatusOr<VersionRecord> ParseVersionRecord(std::string_view json);
absl::StatusOr<Event> ParseEvent(std::string_view json);

// ParseManifest and ParseVersionRecord give FAILED_PRECONDITION for a format newer than
// kStoreFormat, and for a key that this release does not know.
absl::StatusOr<Manifest> ParseManifest(std::string_view json);

}  // namespace torchd
