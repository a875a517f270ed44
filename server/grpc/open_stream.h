#pragma once

#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "inference/service.pb.h"

#include "core/serving/registry.h"

namespace torchd {

using OpenStreamReactor =
    grpc::ServerBidiReactor<inference::ModelInferRequest, inference::ModelStreamInferResponse>;

// Serves one ModelStreamInfer call. The reactor deletes itself.
OpenStreamReactor* StartOpenStream(Registry& registry, grpc::CallbackServerContext& context);

}  // namespace torchd
