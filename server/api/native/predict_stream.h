#pragma once

#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"

#include "core/serving/registry.h"
#include "server/access/access.h"
#include "torchd/v1/inference.pb.h"

namespace torchd {

using PredictStreamReactor = grpc::ServerBidiReactor<v1::PredictRequest, v1::PredictResponse>;

// The reactor deletes itself when the call ends.
PredictStreamReactor* StartPredictStream(Registry& registry, const Access& access,
                                         grpc::CallbackServerContext& context);

}  // namespace torchd
