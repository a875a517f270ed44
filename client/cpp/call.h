// Helpers that the client's RPCs share. Internal to client/cpp.
#pragma once

#include <memory>
#include <random>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

#include "client/cpp/client.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "torchd/v1/admin.grpc.pb.h"
#include "torchd/v1/inference.grpc.pb.h"

namespace torchd::client {

inline ChangeOptions WithRequestId(ChangeOptions options) {
  if (!options.request_id.empty()) return options;
  std::random_device random;
  options.request_id = absl::StrFormat("%08x%08x%08x", random(), random(), random());
  return options;
}

// A change that has no id might be made twice.
template <typename Request>
bool IsSafeToRepeat(const Request& request) {
  if constexpr (requires { request.if_current(); }) return !request.request_id().empty();
  return true;
}

template <typename Request>
Request RequestFor(const std::string& model, const ChangeOptions& options) {
  Request request;
  request.set_model(model);
  request.set_request_id(options.request_id);
  request.set_message(options.message);
  if (options.if_current) request.set_if_current(*options.if_current);
  return request;
}

template <typename Request>
Request RequestFor(const std::string& model, int64_t version) {
  Request request;
  request.set_model(model);
  request.set_version(version);
  return request;
}

struct Client::Connection {
  std::string address;
  std::shared_ptr<grpc::Channel> channel;
  bool has_tls = false;
  std::string authorization;
  std::unique_ptr<v1::Inference::Stub> inference = v1::Inference::NewStub(channel);
  std::unique_ptr<v1::Admin::Stub> admin = v1::Admin::NewStub(channel);
};

class Client::Call {
 public:
  explicit Call(const Client& client) : Call(*client.connection_, absl::Now() + client.timeout_) {}

  grpc::ClientContext* context() { return &context_; }

  absl::Status Convert(const grpc::Status& grpc_status) const {
    absl::Status status(static_cast<absl::StatusCode>(grpc_status.error_code()),
                        grpc_status.error_message());
    if (!IsDisconnected(grpc_status)) return status;
    const bool may_need_tls = !connection_.has_tls && WasHungUpOn(status);
    return Annotate(status, absl::StrCat("cannot reach torchd at ", Printable(connection_.address),
                                         may_need_tls ? ", which may need TLS" : ""));
  }

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Unary(const std::unique_ptr<Stub>& stub,
                                 grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                              Response*),
                                 const Request& request) {
    Response response;
    grpc::Status status = ((*stub).*method)(&context_, request, &response);
    // After a shortage of memory, gRPC's server closes the next connection as soon as it opens.
    if (IsDisconnected(status) && IsSafeToRepeat(request))
      status = ((*stub).*method)(Call(connection_, deadline_).context(), request, &response);
    ABSL_RETURN_IF_ERROR(Convert(status));
    return response;
  }

 private:
  Call(const Connection& connection, absl::Time deadline)
      : connection_(connection), deadline_(deadline) {
    if (deadline != absl::InfiniteFuture()) context_.set_deadline(absl::ToChronoTime(deadline));
    if (!connection_.authorization.empty())
      context_.AddMetadata("authorization", connection_.authorization);
  }

  // A channel may change its state a moment after its calls have failed.
  bool IsDisconnected(const grpc::Status& status) const {
    return status.error_code() == grpc::StatusCode::UNAVAILABLE &&
           connection_.channel->WaitForStateChange(
               GRPC_CHANNEL_READY, absl::ToChronoTime(absl::Now() + absl::Milliseconds(20)));
  }

  // A port with TLS hangs up on a client without it. gRPC reports that only as text, which chooses
  // nothing but the wording of the message.
  static bool WasHungUpOn(const absl::Status& status) {
    return absl::StrContains(status.message(), "Socket closed") ||
           absl::StrContains(status.message(), "reset by peer");
  }

  const Connection& connection_;
  const absl::Time deadline_;
  grpc::ClientContext context_;
};

}  // namespace torchd::client
