#include "core/store/event_log.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <utility>

#include "absl/strings/str_split.h"

namespace torchd {
namespace {

constexpr const char* kOlderLog = "events.1.jsonl";
constexpr uint64_t kFullSize = uint64_t{4} << 20U;

}  // namespace

absl::Status AppendToEventLog(FileSystem& files, const FileSystem::Path& folder,
                              std::span<const Event> events) {
  std::string lines;
  if (const auto log = files.OpenForReading(folder / kEventLog); log.ok() && (*log)->size() > 0) {
    char last = '\n';
    ABSL_RETURN_IF_ERROR((*log)->ReadAt((*log)->size() - 1, {&last, 1}));
    if ((*log)->size() >= kFullSize) {
      ABSL_RETURN_IF_ERROR(files.Rename(folder / kEventLog, folder / kOlderLog));
    } else if (last != '\n') {
      lines = "\n";
    }
  }
  for (const Event& event : events) lines += ToJson(event);
  ABSL_ASSIGN_OR_RETURN(const auto log,
                        files.OpenForWriting(folder / kEventLog, FileSystem::Mode::kAppend));
  return log->Append(lines);
}

absl::StatusOr<std::vector<Event>> ReadEventLog(FileSystem& files, const FileSystem::Path& folder,
                                                size_t count) {
  std::vector<Event> events;
  for (const char* name : {kEventLog, kOlderLog}) {
    const auto log = files.OpenForReading(folder / name);
    if (events.size() == count || absl::IsNotFound(log.status())) continue;
    ABSL_RETURN_IF_ERROR(log.status());
    ABSL_ASSIGN_OR_RETURN(const std::string text, ReadAll(**log));
    const std::vector<std::string_view> lines = absl::StrSplit(text, '\n', absl::SkipEmpty());
    for (const std::string_view line : std::views::reverse(lines)) {
      if (events.size() == count) break;
      if (absl::StatusOr<Event> event = ParseEvent(line); event.ok())
        events.push_back(*std::move(event));
    }
  }
  std::ranges::reverse(events);
  return events;
}

}  // namespace torchd
