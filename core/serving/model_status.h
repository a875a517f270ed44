#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/status.h"
#include "core/dispatch/live_version.h"
#include "core/dispatch/shadow.h"

namespace torchd {

enum class ModelState : uint8_t {
  kLoading,
  kServing,
  kFailed,
  kUnloaded,
  kAbsent,  // deleted, or not created yet; clients do not see the model
};

enum class VersionRole : uint8_t { kCurrent, kWarm, kStaged, kStored, kCanary, kShadow };

// Why this member of a fleet does not serve all that the shared manifest asks for.
struct Lag {
  int64_t generation = 0;  // of that manifest
  std::string why;

  bool operator==(const Lag&) const = default;
};

// A model at one moment. It never changes once published, and keeps its versions in memory.
struct ModelStatus {
  ModelState state = ModelState::kLoading;
  std::string problem;  // why the model failed to load, or why its folder's files are not in use
  Manifest manifest;
  LiveVersions resident;  // the versions that answer: the current one, and then the rest in order
  std::shared_ptr<Shadow> shadow;
  std::optional<Lag> lag;

  // Null if the model is not serving.
  const Version* current() const { return resident.empty() ? nullptr : &resident[0]->version; }
  // Null if the version is not in memory.
  std::shared_ptr<LiveVersion> Resident(int64_t number) const;
  // The record's module if a resident version has it, or else null.
  const Module* ModuleOf(const VersionRecord& record) const;
  VersionRole RoleOf(int64_t number) const;

  // The version that has `label`. If `label` is empty, `number`, where 0 is the current version.
  absl::StatusOr<int64_t> Resolve(int64_t number, const std::string& label) const;

  // What to tell an operator: the lag, the problem, or why a checkpoint in a bucket was refused.
  std::string Trouble() const;
  absl::Status WhyNotServing() const;
};

// `status` with the model's name before its message.
absl::Status ForModel(std::string_view model, const absl::Status& status);

}  // namespace torchd
