#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/dispatch/shadow.h"
#include "core/store/records.h"
#include "core/version/version.h"

namespace torchd {

enum class ModelState : uint8_t {
  kLoading,
  kServing,
  kFailed,
  kUnloaded,
  kAbsent,  // deleted, or not created yet; only the registry knows of it
};

enum class VersionRole : uint8_t { kCurrent, kWarm, kStaged, kStored, kCanary, kShadow };

// What keeps a replica from serving all that a shared store's manifest routes.
struct Lag {
  int64_t generation = 0;
  std::string why;

  bool operator==(const Lag&) const = default;
};

// An immutable picture of a model. Holding one keeps its versions in memory.
struct ModelStatus {
  ModelState state = ModelState::kLoading;
  std::string problem;  // why it failed to load, or why its folder's files are not in use
  Manifest manifest;
  std::vector<std::shared_ptr<Version>> resident;  // those that answer, the current one first
  std::shared_ptr<Shadow> shadow;
  std::optional<Lag> lag;

  // The lag's reason, `problem`, or else why a bucket's newest checkpoint was refused.
  std::string Trouble() const;

  std::shared_ptr<Version> Resident(int64_t number) const;
  absl::Status WhyNotServing() const;
  VersionRole RoleOf(int64_t number) const;

  // The record's module, if a version in memory has it; or else null.
  const Module* ModuleOf(const VersionRecord& record) const;
  const Version* current() const { return resident.empty() ? nullptr : resident[0].get(); }

  // The number of the version with that label; with none, `number`, where 0 is the current one.
  absl::StatusOr<int64_t> Resolve(int64_t number, const std::string& label) const;
};

}  // namespace torchd
