// A model's events in the local store, one to a line. Internal to core/store.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

#include "core/store/file_system.h"
#include "core/store/records.h"

namespace torchd {

inline constexpr const char* kEventLog = "events.jsonl";

// A log that is full is set aside, in place of the one before it.
absl::Status AppendToEventLog(FileSystem& files, const FileSystem::Path& folder,
                              std::span<const Event> events);

// Passes over a line that a crash has torn.
absl::StatusOr<std::vector<Event>> ReadEventLog(FileSystem& files, const FileSystem::Path& folder,
                                                size_t count);

}  // namespace torchd
