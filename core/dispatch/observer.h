#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/time/time.h"

#include "core/base/status.h"

namespace torchd {

enum class SwapResult : uint8_t { kSuccess, kStaged, kRefused, kFailed };

enum class ShadowResult : uint8_t { kCompared, kMismatched, kFailed, kDropped };

// Receives one model's events, for metrics. Called from many threads, on the request path.
class ModelObserver {
 public:
  virtual ~ModelObserver() = default;

  virtual void OnRequest(absl::StatusCode /*code*/, absl::Duration /*latency*/) {}
  virtual void OnDequeue(absl::Duration /*wait*/) {}

  // One run of the model, for one request or a batch of them.
  virtual void OnRun(size_t /*requests*/, size_t /*peak_bytes*/, size_t /*escaped_bytes*/) {}

  // The model itself raised an error for a request that was well formed.
  virtual void OnModelError() {}

  virtual void OnSwap(SwapResult /*result*/, absl::Duration /*duration*/) {}
  virtual void OnAutomaticRollback() {}

  // `run_time` is valid if the shadow answered, and `distance` (relative) if it was compared.
  virtual void OnShadow(ShadowResult /*result*/, absl::Duration /*run_time*/, double /*distance*/) {
  }
};

}  // namespace torchd
