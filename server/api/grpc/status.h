#pragma once

#include "grpcpp/support/status.h"

#include "core/base/status.h"

namespace torchd {

// Shortens a long message: clients drop a reply whose metadata passes 8 KB.
grpc::Status ToGrpc(const absl::Status& status);

}  // namespace torchd
