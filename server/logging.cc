#include "server/logging.h"

#include <atomic>
#include <cstdio>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

#include "core/base/log_fields.h"
#include "core/base/text.h"
#include "server/crash_report.h"

namespace torchd {
namespace {

std::string AsText(const absl::LogEntry& entry, const LogFields& fields) {
  const std::string text = OnOneLine(entry.text_message());
  return absl::StrFormat(
      "%s %-7s %s%s",
      absl::FormatTime("%Y-%m-%d %H:%M:%E3S", entry.timestamp(), absl::LocalTimeZone()),
      absl::LogSeverityName(entry.log_severity()), Printable(text),
      fields.request_id.empty() ? "" : " [request " + Quote(fields.request_id) + "]");
}

std::string AsJson(const absl::LogEntry& entry, const LogFields& fields) {
  nlohmann::ordered_json json = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", entry.timestamp(), absl::UTCTimeZone())},
      {"level", absl::AsciiStrToLower(absl::LogSeverityName(entry.log_severity()))},
      {"message", entry.text_message()}};
  if (!fields.model.empty()) json["model"] = fields.model;
  if (fields.version != 0) json["version"] = fields.version;
  if (!fields.request_id.empty()) json["request_id"] = fields.request_id;
  if (!fields.action.empty()) json["action"] = fields.action;
  if (!fields.author.empty()) json["author"] = fields.author;
  if (!fields.code.empty()) {
    json["code"] = fields.code;
    json["seconds"] = fields.seconds;
  }
  return json.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

class LineSink final : public absl::LogSink {
 public:
  explicit LineSink(bool json) : json_(json) {}

  void Send(const absl::LogEntry& entry) override {
    // gRPC logs each failed handshake, so any stranger could flood the log.
    if (entry.source_basename() == "ssl_transport_security.cc") {
      const int64_t period = absl::ToUnixSeconds(entry.timestamp()) / 10;
      if (handshake_period_.exchange(period) == period) return;
    }
    const LogFields fields = LogScope::Current() != nullptr ? *LogScope::Current() : LogFields();
    const std::string line = (json_ ? AsJson : AsText)(entry, fields) + "\n";
    (void)std::fputs(line.c_str(), stderr);
  }

 private:
  const bool json_;
  std::atomic<int64_t> handshake_period_ = 0;
};

}  // namespace

void StartLogging(const LogOptions& options) {
  static absl::NoDestructor<LineSink> sink(options.json);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::SetMinLogLevel(options.level);
  absl::AddLogSink(sink.get());
  SetRequestLogging(options.requests);
  ReportCrashes(options.json);
}

}  // namespace torchd
