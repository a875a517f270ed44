// A prediction that came by HTTP, whichever protocol it is in.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "core/serving/registry.h"
#include "core/tensor/errors.h"
#include "server/http/encoding.h"
#include "server/http/exchange.h"

namespace torchd {

// `Base` is PredictCall, or derives from it. The call keeps itself alive until it has replied.
template <typename Base>
class HttpCall : public Base, public std::enable_shared_from_this<HttpCall<Base>> {
 public:
  HttpCall(Registry& registry, std::shared_ptr<HttpExchange> exchange)
      : registry_(registry), exchange_(std::move(exchange)) {}

  // Returns at once, and replies later.
  void Start(uint64_t max_body_bytes) {
    const HttpRequest& given = exchange_->request;
    exchange_->Run(
        given.body.size() > kQuickBytes || !given.Header("content-encoding").empty(),
        [self = this->shared_from_this(), max_body_bytes] { self->Submit(max_body_bytes); });
  }

  // Instead of Start, for a caller who may not use the model.
  void Deny(const absl::Status& reason) {
    self_ = this->shared_from_this();
    registry_.Deny(*this, reason);
  }

 protected:
  // Fills in `request`. A failure counts for the model only if `request.model` has been set, so set
  // that only once the caller is known to be allowed to use it. May throw.
  virtual absl::Status Decode(const HttpRequest& given) = 0;
  // May throw.
  virtual absl::StatusOr<HttpResponse> Encode(const absl::StatusOr<PredictResponse>& response) = 0;
  virtual HttpResponse Refusal(const absl::Status& error) const { return ErrorResponse(error); }

  std::string Id() const override { return std::string(http().Header("x-request-id")); }
  // Its body is gone once the request has been submitted.
  const HttpRequest& http() const { return exchange_->request; }
  Registry& registry() const { return registry_; }

 private:
  // Requests and replies larger than this are converted off the server's thread.
  static constexpr size_t kQuickBytes = size_t{32} << 10U;

  void Submit(uint64_t max_body_bytes) {
    HttpRequest& given = exchange_->request;
    const absl::Status decoded = CatchErrors([&]() -> absl::Status {
      const uint64_t room = registry_.budget().room_for_requests() / 2;
      ABSL_RETURN_IF_ERROR(Decompress(given, std::min(max_body_bytes, room)));
      return Decode(given);
    });
    std::string().swap(given.body);
    self_ = this->shared_from_this();
    if (decoded.ok()) {
      registry_.Predict(*this);
    } else {
      this->request.model.empty() ? registry_.Deny(*this, decoded)
                                  : registry_.Refuse(*this, decoded);
    }
    exchange_->OnAbandoned([&registry = registry_, weak = this->weak_from_this()] {
      if (const std::shared_ptr<HttpCall> call = weak.lock()) registry.Cancel(*call);
    });
  }

  void Respond(absl::StatusOr<PredictResponse> response) final {
    const bool is_large = response.ok() && BytesIn(response->outputs) > kQuickBytes;
    exchange_->Run(is_large, [self = std::move(self_), response = std::move(response)]() mutable {
      absl::StatusOr<HttpResponse> reply = CatchErrors(
          [&] { return self->Encode(std::exchange(response, absl::CancelledError())); });
      self->exchange_->Reply(reply.ok() ? *std::move(reply) : self->Refusal(reply.status()));
    });
  }

  Registry& registry_;
  const std::shared_ptr<HttpExchange> exchange_;
  std::shared_ptr<HttpCall> self_;
};

}  // namespace torchd
