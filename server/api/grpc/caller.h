#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "grpcpp/server_context.h"

#include "server/access/access.h"

namespace torchd {

Caller CallerOf(const Access& access, const grpc::CallbackServerContext& context);

// For the request path. A stream asks for each request, so that it ends with its token.
absl::Status CheckMayPredict(const Access& access, const grpc::CallbackServerContext& context,
                             std::string_view model);

}  // namespace torchd
