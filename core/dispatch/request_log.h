// Logs requests from a thread of its own, so that a stalled log holds up no worker. Thread-safe.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

#include "core/base/log_fields.h"
#include "core/base/status.h"

namespace torchd {

enum class RequestLogging : uint8_t {
  kNone,
  kErrors,  // ten a second at most
  kAll,
};

// For the whole process. It starts as kNone.
void SetRequestLogging(RequestLogging which);

// If this returns true, the caller must call LogRequest.
bool ShouldLogRequest(const absl::Status& result);
void LogRequest(LogFields fields, const absl::Status& result, absl::Duration latency);

// Waits for the lines that have yet to be written, for a second at most.
void FlushRequestLog();

}  // namespace torchd
