#pragma once

#include "absl/base/log_severity.h"

#include "core/dispatch/request_log.h"

namespace torchd {

struct LogOptions {
  bool json = false;
  absl::LogSeverityAtLeast level = absl::LogSeverityAtLeast::kInfo;
  RequestLogging requests = RequestLogging::kErrors;
};

// Sends the log to standard error, one line to a message. REQUIRES: called once.
void StartLogging(const LogOptions& options);

}  // namespace torchd
