// What every call that changes something has in common.
#pragma once

#include <string>
#include <string_view>

#include "grpcpp/server_context.h"

#include "core/base/status.h"
#include "core/serving/change.h"
#include "server/access/access.h"
#include "server/api/native/describe.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Takes any request message that has these fields.
template <typename Request>
ChangeOptions OptionsOf(const Request& request, const Caller& caller,
                        const grpc::CallbackServerContext& context) {
  ChangeOptions options{.request_id = std::string(request.request_id()),
                        .message = std::string(request.message()),
                        .author = caller.Author(),
                        .abandoned = [&context] { return context.IsCancelled(); }};
  if (request.has_if_current()) options.if_current = request.if_current();
  return options;
}

inline absl::Status ReportChange(std::string_view model, const absl::StatusOr<ChangeResult>& result,
                                 v1::Change& change) {
  if (result.ok()) change = DescribeChange(model, *result);
  return result.status();
}

}  // namespace torchd
