// Converts between Predict's protobuf messages and the core's request and response.
#pragma once

#include "grpcpp/server_context.h"

#include "core/base/status.h"
#include "core/dispatch/call.h"
#include "core/tensor/memory_budget.h"
#include "server/access/slow_transfers.h"
#include "torchd/v1/inference.pb.h"

namespace torchd {

absl::Time DeadlineOf(const grpc::CallbackServerContext& context);

absl::Status Decode(const grpc::CallbackServerContext& context, const v1::PredictRequest& proto,
                    MemoryBudget& budget, PredictRequest& request);

// Fills in all but the model's name.
absl::Status Encode(const PredictResponse& response, v1::PredictResponse& proto);

// Calls CountUnsent for a reply that is about to be sent. REQUIRES: `context` outlives the result.
Unsent CountReply(grpc::CallbackServerContext& context, const google::protobuf::Message& reply);

absl::Status ReplyTooLarge(size_t bytes);

}  // namespace torchd
