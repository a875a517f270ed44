// Converts between the Open Inference Protocol's gRPC messages and InferCall.
#pragma once

#include "grpcpp/server_context.h"
#include "inference/service.pb.h"

#include "core/base/status.h"
#include "core/serving/registry.h"
#include "server/access/access.h"
#include "server/api/open_inference/infer_call.h"

namespace torchd {

class OpenCall : public oip::InferCall {
 public:
  // Decodes the request, and passes it on. It may take bytes out of `proto`, which is not needed
  // after that.
  void Start(Registry& registry, const Access& access, const grpc::CallbackServerContext& context,
             inference::ModelInferRequest& proto);

 protected:
  // After a failure, `proto` has only the request's id.
  absl::Status Encode(absl::StatusOr<PredictResponse> response,
                      inference::ModelInferResponse& proto);

 private:
  absl::Status Decode(inference::ModelInferRequest& proto);
  absl::Status CheckOutputs(std::span<const oip::Tensor> outputs) const override;
  std::string Id() const override;

  const grpc::CallbackServerContext* context_ = nullptr;
  std::string id_;
};

}  // namespace torchd
