#pragma once

#include <string>
#include <string_view>

#include "grpcpp/server_context.h"

#include "core/base/status.h"
#include "server/access/access.h"

namespace torchd {

Caller CallerOf(const Access& access, const grpc::CallbackServerContext& context);

// A cheap check for inference. Streams call it for each request, so revoking a token ends them.
absl::Status CheckMayPredict(const Access& access, const grpc::CallbackServerContext& context,
                             std::string_view model);

// `given`, or if that is empty the call's x-request-id header.
std::string RequestIdOf(const grpc::CallbackServerContext& context, std::string_view given);

}  // namespace torchd
