// The status page, which changes nothing, and the description of the HTTP API.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "absl/base/call_once.h"

#include "core/serving/registry.h"
#include "server/http/exchange.h"

namespace torchd {

// Thread-safe.
class StatusPage {
 public:
  explicit StatusPage(Registry& registry) : registry_(registry) {}

  // One of its files, which are built in. An empty name is the page itself.
  static std::optional<HttpResponse> File(std::string_view name);

  // What its script shows, as JSON whose layout is no part of the API. Reads the store.
  HttpResponse Data(bool ready, bool with_events);

 private:
  std::vector<Event> RecentEvents();

  Registry& registry_;
  absl::once_flag read_stored_events_;
  std::vector<Event> stored_events_;  // from before the daemon started, which the feed lacks
};

}  // namespace torchd
