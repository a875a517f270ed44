#include "server/logging.h"

#include <cstdio>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

#include "core/format/text.h"

namespace torchd {
namespace {

class LineSink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    const std::string text =
        absl::StrReplaceAll(entry.text_message(), {{":\n  ", ": "}, {"\n  ", "; "}});
    const std::string line = absl::StrFormat(
        "%s %-7s %s\n",
        absl::FormatTime("%Y-%m-%d %H:%M:%E3S", entry.timestamp(), absl::LocalTimeZone()),
        absl::LogSeverityName(entry.log_severity()), Printable(text));
    (void)std::fputs(line.c_str(), stderr);
  }
};

}  // namespace

void StartLogging() {
  static absl::NoDestructor<LineSink> sink;
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(sink.get());
}

}  // namespace torchd
