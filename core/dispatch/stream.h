// A series of requests that share one replica, and so the model's state.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/base/status.h"
#include "core/module/module.h"

namespace torchd {

struct LiveVersion;

// A front end passes the stream with each request, one request at a time, and ends the stream at
// the first failure. The first request opens the stream, which then keeps its version and replica
// until it is destroyed.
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

  // Updates the size of the stream's state after a run that grew the thread's tensors by `bytes`.
  void Grow(int64_t bytes, const Values& inputs, const Values& outputs);

  int64_t bytes_ = 0;  // the size of the stream's state
  std::shared_ptr<LiveVersion> live_;
  std::string label_;                 // used to open the stream; the label may have moved since
  std::unique_ptr<Replica> replica_;  // cloned by the first worker to run it
};

}  // namespace torchd
