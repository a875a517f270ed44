#pragma once

#include "grpcpp/support/status.h"

#include "core/base/status.h"

namespace torchd {

// Shortens a long message: clients drop a reply whose metadata passes 8 KB.
grpc::Status ToGrpc(const absl::Status& status);

// Ends a streaming call at once, and deletes itself.
template <typename Reactor>
class RefusedStream final : public Reactor {
 public:
  explicit RefusedStream(const absl::Status& reason) { this->Finish(ToGrpc(reason)); }
  void OnDone() override { delete this; }
};

}  // namespace torchd
