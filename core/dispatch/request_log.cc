#include "core/dispatch/request_log.h"

#include <atomic>
#include <memory>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/tensor/background_pool.h"

namespace torchd {
namespace {

constexpr int kErrorLinesPerSecond = 10;
constexpr int kMaxUnwrittenLines = 4096;
constexpr size_t kMaxLoggedName = 256;

struct RequestLog {
  std::atomic<RequestLogging> which = RequestLogging::kNone;
  std::atomic<int64_t> second = 0;
  std::atomic<int> in_that_second = 0;
  std::atomic<int> unwritten = 0;
  std::atomic<int64_t> left_out = 0;
  BackgroundPool writer{"torchd-log", 1};
};

RequestLog& TheRequestLog() {
  static absl::NoDestructor<RequestLog> log;
  return *log;
}

void WriteRequest(const LogFields& fields, const absl::Status& result) {
  if (const int64_t left_out = TheRequestLog().left_out.exchange(0); left_out > 0)
    ABSL_LOG(INFO) << left_out << " requests came too fast to be logged";
  const LogScope scope(fields);
  ABSL_LOG(LEVEL(result.ok() ? absl::LogSeverity::kInfo : absl::LogSeverity::kWarning))
      << "model " << Quote(fields.model)
      << (fields.version != 0 ? absl::StrCat(" version ", fields.version) : "") << ": "
      << absl::StrFormat("%s in %.3f ms", fields.code, fields.seconds * 1000)
      << (result.ok() ? "" : ": ") << result.message();
}

}  // namespace

void SetRequestLogging(RequestLogging which) { TheRequestLog().which = which; }

bool ShouldLogRequest(const absl::Status& result) {
  RequestLog& log = TheRequestLog();
  const RequestLogging which = log.which.load(std::memory_order_relaxed);
  if (which == RequestLogging::kNone || (which == RequestLogging::kErrors && result.ok()))
    return false;
  bool has_room = log.unwritten < kMaxUnwrittenLines;
  if (which == RequestLogging::kErrors) {
    const int64_t now = absl::ToUnixSeconds(absl::Now());
    if (log.second.exchange(now) != now) log.in_that_second = 0;
    has_room = has_room && ++log.in_that_second <= kErrorLinesPerSecond;
  }
  if (!has_room) ++log.left_out;
  return has_room;
}

void LogRequest(LogFields fields, const absl::Status& result, absl::Duration latency) {
  fields.model = fields.model.substr(0, kMaxLoggedName);
  fields.request_id = fields.request_id.substr(0, kMaxLoggedName);
  fields.action = "predict";
  fields.code = absl::StatusCodeToString(result.code());
  fields.seconds = absl::ToDoubleSeconds(latency);
  ++TheRequestLog().unwritten;
  TheRequestLog().writer.Post([fields = std::move(fields), result] {
    WriteRequest(fields, result);
    --TheRequestLog().unwritten;
  });
}

void FlushRequestLog() {
  if (TheRequestLog().unwritten == 0) return;
  const auto written = std::make_shared<absl::Notification>();
  TheRequestLog().writer.Post([written] { written->Notify(); });
  written->WaitForNotificationWithTimeout(absl::Seconds(1));
}

}  // namespace torchd
