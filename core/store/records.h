// What the store keeps about a model. docs/store.md describes their JSON.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/fit.h"
#include "core/format/safetensors.h"

namespace torchd {

inline constexpr int kStoreFormat = 1;

struct StoredFile {
  std::string name;
  std::string sha256;
  uint64_t size = 0;
};

// Immutable once committed.
struct VersionRecord {
  int64_t number = 0;
  std::string created;  // RFC 3339
  std::string origin;   // "folder", "push" or "load"
  std::string module_kind;
  StoredFile module;
  StoredFile config;                   // a ModelConfig, with every default resolved
  std::vector<StoredFile> checkpoint;  // empty if the weights are the module's own
  Fit fit;
  Metadata metadata;
  std::vector<std::string> infinite_tensors;

  // Identifies the weights.
  const std::string& digest() const {
    return checkpoint.empty() ? module.sha256 : checkpoint[0].sha256;
  }
};

// The digests of a model folder's parts.
struct FolderDigests {
  std::string module;
  std::string config;
  std::string checkpoint;

  bool operator==(const FolderDigests&) const = default;
};

// Lets a retry get the first answer.
struct RecentRequest {
  std::string id;
  std::string action;
  int64_t version = 0;
  int64_t previous = 0;
  bool staged = false;

  bool operator==(const RecentRequest&) const = default;
};

// All that can change. Version 0 means none.
struct Manifest {
  int64_t generation = 0;  // 0 until the first commit
  int64_t next_version = 1;
  std::vector<int64_t> versions;
  std::vector<int64_t> activations;  // a stack, with the current version last
  std::vector<int64_t> warm;         // others that answer, the most recently current first
  bool loaded = true;
  bool held = false;
  int64_t pending = 0;  // the newest version that the hold has kept from traffic
  FolderDigests seen;
  FolderDigests refused;  // the folder, when a version made from it could not answer
  std::string refusal;    // why; empty if there is none
  std::vector<RecentRequest> recent_requests;

  int64_t current() const { return activations.empty() ? 0 : activations.back(); }
  bool operator==(const Manifest&) const = default;
};

struct Event {
  std::string time;  // RFC 3339
  std::string action;
  int64_t version = 0;
  int64_t current = 0;
  std::string request_id;
};

std::string ToJson(const VersionRecord& record);
std::string ToJson(const Manifest& manifest);
std::string ToJson(const Event& event);  // one line

absl::StatusOr<VersionRecord> ParseVersionRecord(std::string_view json);

// FAILED_PRECONDITION for a format newer than kStoreFormat.
absl::StatusOr<Manifest> ParseManifest(std::string_view json);

}  // namespace torchd
