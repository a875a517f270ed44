#include "server/status/page.h"

#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <ranges>
#include <string>
#include <tuple>
#include <utility>

#include "absl/time/clock.h"
#include "nlohmann/json.hpp"
#include "status_files.h"

#include "server/metrics/memory.h"
#include "server/metrics/metrics.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

constexpr size_t kShownEvents = 20;
constexpr size_t kShownStoredVersions = 3;  // beside those in memory
constexpr size_t kShownMetadataKeys = 16;
constexpr size_t kShownTextSize = 500;

HttpResponse WithPolicy(std::string type, std::string body) {
  HttpResponse response{.content_type = std::move(type), .body = std::move(body)};
  response.headers = {{"Cache-Control", "no-store"},
                      {"Content-Security-Policy",
                       "default-src 'none'; script-src 'self'; style-src 'self'; "
                       "connect-src 'self'; img-src data:; frame-ancestors 'none'"}};
  return response;
}

std::string Clipped(const std::string& text) {
  return text.size() <= kShownTextSize ? text : text.substr(0, kShownTextSize) + "…";
}

Json VersionData(const VersionRecord& record, const ModelStatus& status) {
  constexpr std::array kRoles = {"current", "warm", "staged", "stored", "canary", "shadow"};
  const Manifest& manifest = status.manifest;
  const int64_t number = record.number;
  const std::shared_ptr<LiveVersion> live = status.Resident(number);
  const bool serves = status.state == ModelState::kServing;
  Json json = {{"number", number},
               {"role", kRoles[static_cast<size_t>(status.RoleOf(number))]},
               {"created", record.created},
               {"origin", record.origin},
               {"message", Clipped(record.message)},
               {"metadata_keys", record.metadata.size()},
               {"percent", !serves                             ? 0
                           : number == manifest.current()      ? 100 - manifest.canary.percent
                           : number == manifest.canary.version ? manifest.canary.percent
                                                               : 0},
               {"copied_percent", number == manifest.shadow.version ? manifest.shadow.percent : 0}};
  json["labels"] = json["metadata"] = Json::array();
  for (const auto& [label, labelled] : manifest.labels) {
    if (labelled == number) json["labels"].push_back(label);
  }
  for (const auto& [key, value] : record.metadata | std::views::take(kShownMetadataKeys))
    json["metadata"].push_back(Json::array({Clipped(key), Clipped(value)}));
  if (live != nullptr) {
    const int64_t failed = live->totals.failed;
    json["requests"] = live->totals.answered + failed;
    json["errors"] = failed;
    json["weight_bytes"] = live->version.WeightBytes();
  }
  return json;
}

Json ModelData(const Model& model) {
  constexpr std::array kStates = {"loading", "serving", "failed", "unloaded", "deleted"};
  const std::shared_ptr<const ModelStatus> status = model.status();
  const prometheus::ClientMetric::Histogram latencies = LatenciesOf(model);
  Json json = {{"name", model.name()},
               {"state", kStates[static_cast<size_t>(status->state)]},
               {"held", status->manifest.held},
               {"problem", status->Trouble()},
               {"version_count", status->manifest.versions.size()},
               {"requests", latencies.sample_count},
               {"seconds", latencies.sample_sum}};
  for (const auto& bucket : latencies.bucket)
    json["counts_up_to"].push_back(bucket.cumulative_count);
  if (const Version* current = status->current()) {
    const std::vector<Task>& tasks = current->interface.processing()->tasks;
    if (!tasks.empty() && tasks[0].signature.method != "tokenize") {
      json["task"] = {{"method", tasks[0].signature.method},
                      {"takes_text", !tasks[0].text_output.empty()},
                      {"takes_images", !tasks[0].image_output.empty()}};
    }
  }
  json["versions"] = Json::array();
  for (size_t stored = 0; const int64_t number : std::views::reverse(status->manifest.versions)) {
    if (const std::shared_ptr<LiveVersion> live = status->Resident(number)) {
      json["versions"].push_back(VersionData(live->version.record, *status));
    } else if (stored++ < kShownStoredVersions) {
      if (const absl::StatusOr<VersionRecord> record = model.Record(number); record.ok())
        json["versions"].push_back(VersionData(*record, *status));
    }
  }
  return json;
}

// Sorts the newest first, removes duplicates, and keeps kShownEvents.
void KeepLatest(std::vector<Event>& events) {
  const auto key = [](const Event& event) {
    return std::tie(event.time, event.model, event.detail);
  };
  std::ranges::sort(events, std::greater(), key);
  events.erase(std::ranges::unique(events, {}, key).begin(), events.end());
  if (events.size() > kShownEvents) events.resize(kShownEvents);
}

}  // namespace

std::optional<HttpResponse> StatusPage::File(std::string_view name) {
  if (name.empty()) return WithPolicy("text/html; charset=utf-8", std::string(kPageHtml));
  if (name == "status.css") return WithPolicy("text/css; charset=utf-8", std::string(kPageCss));
  if (name == "openapi.json") return WithPolicy("application/json", std::string(kOpenApi));
  if (name == "try.js") return WithPolicy("text/javascript; charset=utf-8", std::string(kTryJs));
  if (name == "status.js")
    return WithPolicy("text/javascript; charset=utf-8", std::string(kPageJs));
  return std::nullopt;
}

std::vector<Event> StatusPage::RecentEvents() {
  absl::call_once(read_stored_events_, [this] {
    for (const std::shared_ptr<Model>& model : registry_.Models()) {
      std::ranges::move(
          registry_.store().ReadEvents(model->name(), kShownEvents).value_or(std::vector<Event>()),
          std::back_inserter(stored_events_));
    }
    KeepLatest(stored_events_);
  });
  std::vector<Event> events = registry_.events().Latest(kShownEvents);
  events.insert(events.end(), stored_events_.begin(), stored_events_.end());
  KeepLatest(events);
  return events;
}

HttpResponse StatusPage::Data(bool ready, bool with_events) {
  const v1::GetMemoryResponse memory = MeasureMemory(registry_);
  Json json = {{"version", TORCHD_VERSION},
               {"ready", ready},
               {"resident_bytes", memory.resident_bytes()},
               {"memory", PartsOf(memory)},
               {"latency_bounds", LatencyBounds()}};
  json["models"] = Json::array();
  for (const std::shared_ptr<Model>& model : registry_.Models())
    json["models"].push_back(ModelData(*model));
  json["time"] = absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch());
  if (with_events) {
    json["events"] = Json::array();
    for (const Event& event : RecentEvents()) {
      json["events"].push_back({{"time", event.time},
                                {"model", event.model},
                                {"action", event.action},
                                {"detail", Clipped(event.detail)},
                                {"message", Clipped(event.message)}});
    }
  }
  return WithPolicy("application/json", json.dump(-1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace torchd
