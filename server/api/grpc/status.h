#pragma once

#include "absl/status/status.h"
#include "grpcpp/support/status.h"

namespace torchd {

// Shortens a long message: clients drop a reply whose metadata passes 8 KB.
grpc::Status ToGrpc(const absl::Status& status);

}  // namespace torchd
