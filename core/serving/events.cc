#include "core/serving/events.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/log_fields.h"
#include "core/base/text.h"

namespace torchd {
namespace {

constexpr size_t kMaxKept = 1024;

// What became of the model as a whole, or of the version that was made; empty if nothing did.
std::string Headline(const Manifest& before, const Manifest& after, int64_t version) {
  if (after.deleted) return before.deleted ? "" : "deleted";
  if (!after.loaded) return before.loaded ? absl::StrCat("unloaded version ", version) : "";
  if (version != after.current() && std::ranges::count(after.folders.offered, version) > 0)
    return absl::StrCat("version ", version, " answers by its number");
  if (version != after.current())
    return absl::StrCat(version == after.pending ? "held, so only " : "", "staged version ",
                        version);
  const bool changed = !before.loaded || version != before.current() || before.held != after.held;
  return changed ? absl::StrCat("serving version ", version) : "";
}

}  // namespace

std::vector<Event> EventsBetween(const Manifest& before, const Manifest& after,
                                 const Event& cause) {
  std::vector<Event> events;
  const auto add = [&](std::string_view action, int64_t version, std::string detail) {
    Event& event = events.emplace_back(cause);
    event.generation = after.generation;
    event.action = action;
    event.version = version;
    event.current = after.current();
    event.detail = std::move(detail);
    if (events.size() > 1) event.message.clear();
  };
  std::vector<int64_t> made;
  std::ranges::set_difference(after.versions, before.versions, std::back_inserter(made));
  const int64_t subject = made.empty() ? after.current() : made[0];
  if (std::string headline = Headline(before, after, subject); !cause.detail.empty()) {
    add(cause.action, cause.version,
        absl::StrCat(cause.detail, headline.empty() ? "" : "; ", headline));
  } else if (!headline.empty()) {
    add(cause.action, subject, std::move(headline));
  }
  if (after.deleted) return events;

  for (const auto& [label, version] : after.labels) {
    if (!before.labels.contains(label) || before.labels.at(label) != version)
      add("label", version, absl::StrCat("the label ", Quote(label), " names version ", version));
  }
  for (const auto& [label, version] : before.labels) {
    if (!after.labels.contains(label))
      add("label", version,
          absl::StrCat("removed the label ", Quote(label), " from version ", version));
  }
  const auto add_share = [&](const char* action, const char* gets, const Share& old,
                             const Share& now) {
    if (old.version != 0 && old.version != now.version)
      add(action, old.version, absl::StrCat("version ", old.version, " is no longer the ", action));
    if (now.version != 0 && now != old)
      add(action, now.version,
          absl::StrCat("version ", now.version, gets, now.percent, "% of the traffic"));
  };
  add_share("canary", " gets ", before.canary, after.canary);
  add_share("shadow", " gets a copy of ", before.shadow, after.shadow);
  if (after.pending != before.pending && after.pending != 0 && made.empty())
    add(cause.action, after.pending, Headline({}, {.pending = after.pending}, after.pending));
  for (const int64_t version : before.folders.offered) {
    if (std::ranges::count(after.folders.offered, version) == 0)
      add("folder", version, absl::StrCat("version ", version, " has left the version policy"));
  }
  for (const int64_t version : before.versions) {
    if (!std::ranges::binary_search(after.versions, version))
      add("retention", version, absl::StrCat("removed version ", version));
  }
  return events;
}

void EventFeed::Add(Event event) {
  const LogFields fields{event.model, event.version, event.request_id, event.action, event.author};
  const LogScope scope(fields);
  const bool is_trouble =
      event.action == "refused" || event.action == "auto-rollback" || event.action == "recover";
  ABSL_LOG(LEVEL(is_trouble ? absl::LogSeverity::kWarning : absl::LogSeverity::kInfo))
      << "model " << Quote(event.model) << ": " << event.detail
      << (event.action == "refused" ? "" : absl::StrCat(" (", event.action, ")"))
      << (event.message.empty() ? "" : ": " + Printable(event.message))
      << (event.author.empty() ? "" : " [by " + event.author + "]");
  const absl::MutexLock lock(mutex_);
  if (events_.size() == kMaxKept) events_.pop_front();
  events_.push_back(std::move(event));
  ++end_;
}

std::vector<Event> EventFeed::Latest(size_t count) const {
  const absl::MutexLock lock(mutex_);
  return {events_.end() - static_cast<ptrdiff_t>(std::min(count, events_.size())), events_.end()};
}

uint64_t EventFeed::position() const {
  const absl::MutexLock lock(mutex_);
  return end_;
}

absl::StatusOr<std::vector<Event>> EventFeed::Wait(uint64_t& position,
                                                   absl::Duration timeout) const {
  const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return closed_ || end_ > position;
  };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&has_news), timeout);
  const uint64_t count = end_ - std::exchange(position, end_);
  if (count > events_.size())
    return ResourceExhausted("events came faster than they were read; watch again");
  if (count == 0 && closed_) return Unavailable("torchd is stopping");
  return std::vector(events_.end() - static_cast<ptrdiff_t>(count), events_.end());
}

void EventFeed::Close() {
  const absl::MutexLock lock(mutex_);
  closed_ = true;
}

}  // namespace torchd
