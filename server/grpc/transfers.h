// The two streams that carry checkpoints. Both block.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

#include "core/serving/registry.h"
#include "server/grpc/blocking.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// From any request that has the fields.
template <typename Request>
ChangeOptions OptionsOf(const Request& request, const grpc::CallbackServerContext& context) {
  ChangeOptions options{.request_id = std::string(request.request_id()),
                        .abandoned = [&context] { return context.IsCancelled(); }};
  if (request.has_if_current()) options.if_current = request.if_current();
  return options;
}

absl::Status ReportChange(std::string_view model, const absl::StatusOr<ChangeResult>& result,
                          v1::Change& change);

absl::Status ReceiveStateDict(Registry& registry, uint64_t max_bytes,
                              BlockingReader<v1::UploadStateDictRequest>& stream,
                              v1::UploadStateDictResponse& reply);

absl::Status SendStateDict(Registry& registry, const v1::DownloadStateDictRequest& request,
                           BlockingWriter<v1::DownloadStateDictResponse>& stream);
absl::Status SendModule(Registry& registry, const v1::ExportModuleRequest& request,
                        BlockingWriter<v1::ExportModuleResponse>& stream);

}  // namespace torchd
