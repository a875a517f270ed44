// A model's events in the local store, one to a line. Internal to core/store.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/base/status.h"
#include "core/store/file_system.h"
#include "core/store/records.h"

namespace torchd {

inline constexpr const char* kEventLog = "events.jsonl";

// Rotates a full log, keeping one older file.
absl::Status AppendToEventLog(FileSystem& files, const FileSystem::Path& folder,
                              std::span<const Event> events);

// The last `count` events, oldest first. Skips a line that a crash left incomplete.
absl::StatusOr<std::vector<Event>> ReadEventLog(FileSystem& files, const FileSystem::Path& folder,
                                                size_t count);

}  // namespace torchd
