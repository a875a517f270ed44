// What the store keeps about a model. docs/store.md describes their JSON.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "core/checkpoint/fit.h"
#include "core/format/safetensors.h"

namespace torchd {

inline constexpr int kStoreFormat = 2;

struct StoredFile {
  std::string name;
  std::string sha256;
  uint64_t size = 0;

  bool operator==(const StoredFile&) const = default;
};

// Identifies a checkpoint: its one file's SHA-256, or else that of what sha256sum prints for its
// files in order of name.
std::string DigestOf(std::vector<StoredFile> files);

// Records hold times as RFC 3339 text. What is no such text is the infinite future.
std::string TimeAsText(absl::Time time);
absl::Time TimeIn(const std::string& text);

// Immutable once committed.
struct VersionRecord {
  int64_t number = 0;
  std::string created;
  std::string origin;  // "folder", "push", "create", "load" or "source"
  std::string message;
  std::string module_kind;
  StoredFile module;
  StoredFile config;                   // a ModelConfig, with every default resolved
  std::vector<StoredFile> checkpoint;  // empty if the weights are the module's own
  std::string weights_time;            // when their files were last written, or else pushed
  Fit fit;
  Metadata metadata;
  std::map<std::string, std::string> kinds;  // by the module's names
  std::vector<std::string> infinite_tensors;
  bool allows_non_finite = false;  // its push did
  // What it passed its checks in, which may be higher than its config asks. Empty in format 1.
  std::string precision;
  // Settings from the config.json beside a TorchScript file or a package.
  std::map<std::string, std::string> exported_from;

  std::vector<StoredFile> files() const {
    std::vector<StoredFile> all = checkpoint;
    all.insert(all.end(), {module, config});
    return all;
  }

  // Identifies the weights.
  std::string digest() const { return checkpoint.empty() ? module.sha256 : DigestOf(checkpoint); }
};

// The digests of a model folder's parts.
struct FolderDigests {
  std::string module;
  std::string config;
  std::string checkpoint;

  bool operator==(const FolderDigests&) const = default;
};

// A config digest that no folder has, so that the folder's config counts as changed.
inline constexpr const char* kUnappliedConfig = "unapplied";

inline FolderDigests PartsOf(const VersionRecord& record) {
  return {record.module.sha256, record.config.sha256, record.digest()};
}

// The newest checkpoint that was taken from a config's `source`.
struct Followed {
  std::string pattern;
  std::string path;
  std::string time;  // when it was taken; in a bucket, when it was written

  // Only for a source in a bucket.
  std::string stamp;                 // changes with any of its files
  std::string marker;                // changes when its marker is written again
  std::vector<std::string> refused;  // keys of newer ones, which no replica need try again
  std::string refusal;               // why the newest was refused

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

// The model's rules for its versions, whichever of them is current. Each is from the last config
// that stated it.
struct Policy {
  Retention retention;
  AutoRollbackConfig auto_rollback;
  SourceConfig source;
  StoredFile gates;  // a stored config that has them; with no digest if there are none

  bool operator==(const Policy&) const = default;
};

// Lets a retry get the first answer.
struct RecentRequest {
  std::string id;
  std::string action;
  int64_t version = 0;
  int64_t previous = 0;
  bool staged = false;
  std::string upload;     // the digest of what came with it
  std::string arguments;  // a digest of what else it asked for; empty in format 1

  bool operator==(const RecentRequest&) const = default;
};

struct AppliedConfig {
  std::string source;  // the digest of the files that it was read from
  StoredFile file;
  std::string precision;  // as in VersionRecord

  bool operator==(const AppliedConfig&) const = default;
};

// For a model whose folder has a numbered folder for each version.
struct NumberedFolders {
  std::map<int64_t, std::string> taken;  // the module's digest, for those that became versions
  std::vector<int64_t> offered;          // those that answer, in order
  std::vector<int64_t> promoted;         // those that were made current as the highest, in order
  std::vector<std::pair<int64_t, int64_t>> gaps;  // first and last of the numbers that were skipped

  // These take the place of the records' own. The folders give the numbers, so an edit of the
  // config cannot have one.
  std::map<int64_t, AppliedConfig> configs;

  bool operator==(const NumberedFolders&) const = default;
};

// All that can change. Version 0 means none.
struct Manifest {
  int64_t generation = 0;  // 0 until the first commit
  int64_t next_version = 1;
  std::vector<int64_t> versions;
  std::vector<int64_t> activations;  // a stack, with the current version last
  std::vector<int64_t> warm;         // others that answer, the most recently current first
  std::vector<int64_t> staged;       // kept from traffic on request, and never current since
  std::vector<int64_t> withheld;     // likewise, by a hold
  std::map<std::string, int64_t> labels;
  Share canary;
  Share shadow;
  std::string activated;          // when the current version became so; empty if by a rollback
  std::vector<int64_t> unproven;  // the activations that have not passed their trial
  Policy policy;
  // Read from format 1, which kept all the rules but retention in the current version's config.
  bool lacks_policy = false;
  bool loaded = true;
  bool deleted = false;  // only the numbering and the past requests are kept
  bool held = false;
  int64_t pending = 0;  // the newest version that the hold has kept from traffic
  FolderDigests seen;
  Followed followed;
  FolderDigests refused;  // the folder, when a version made from it could not answer
  std::string refusal;    // why; empty if there is none
  std::vector<RecentRequest> recent_requests;
  NumberedFolders folders;

  int64_t current() const { return activations.empty() ? 0 : activations.back(); }
  int64_t rollback_target() const { return activations.size() < 2 ? 0 : activations.rbegin()[1]; }
  bool operator==(const Manifest&) const = default;
};

// The digests of the files that the manifest itself names, besides those of its versions' records.
std::set<std::string> FilesNamedBy(const Manifest& manifest);

// `record`, with any config that the manifest has put in place of its own.
VersionRecord WithAppliedConfig(VersionRecord record, const Manifest& manifest);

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
  std::string author;  // empty if nobody asked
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

// It and ParseVersionRecord give FAILED_PRECONDITION for a format newer than kStoreFormat, and for
// a key that this release does not know.
absl::StatusOr<Manifest> ParseManifest(std::string_view json);

}  // namespace torchd
