// A series of requests that share one replica, and so the model's state.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"

#include "core/module/module.h"

namespace torchd {

struct LiveVersion;

// A front end passes it with each of the requests, one at a time, and ends the series at the first
// that fails. The first opens it; it then keeps its version and replica until it is destroyed.
class Stream {
 public:
  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

 private:
  friend class Execution;
  friend class Registry;

  // Fails if the model has all the streams that its config allows.
  absl::Status Open(std::shared_ptr<LiveVersion> version, const std::string& label);

  // Accounts for a run, over which the worker's tensors grew by `bytes`.
  void Grow(int64_t bytes, const Values& inputs, const Values& outputs);

  int64_t bytes_ = 0;  // of the state that is its own
  std::shared_ptr<LiveVersion> live_;
  std::string label_;                 // that it was opened by, which may have moved since
  std::unique_ptr<Replica> replica_;  // cloned by the first worker to run it
};

}  // namespace torchd
