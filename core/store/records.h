// What the store keeps about a model. docs/store.md describes their JSON.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "core/checkpoint/fit.h"
#include "core/format/safetensors.h"

namespace torchd {

inline constexpr int kStoreFormat = 1;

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

// Lets a retry get the first answer.
struct RecentRequest {
  std::string id;
  std::string action;
  int64_t version = 0;
  int64_t previous = 0;
  bool staged = false;
  std::string upload;  // the digest of what came with it

  bool operator==(const RecentRequest&) const = default;
};

struct AppliedConfig {
  std::string source;  // the digest of the files that it was read from
  StoredFile file;

  bool operator==(const AppliedConfig&) const = default;
};

// For a model whose folder has a numbered folder for each version.
struct NumberedFolders {
  std::map<int64_t, std::string> taken;  // the module's digest, for those that became versions
  std::vector<int64_t> offered;          // those that answer, in order
  std::vector<int64_t> followed;         // those that were made current as the highest, in order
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
  std::map<std::string, int64_t> labels;
  Share canary;
  Share shadow;
  std::string activated;          // when the current version became so; empty if by a rollback
  std::vector<int64_t> unproven;  // the activations that have not passed their trial
  Retention retention;            // the last config's to arrive, whichever version is current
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

// FAILED_PRECONDITION for a format newer than kStoreFormat.
absl::StatusOr<Manifest> ParseManifest(std::string_view json);

}  // namespace torchd
