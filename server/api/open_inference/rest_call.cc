#include "server/api/open_inference/rest_call.h"

#include <utility>
#include <vector>

#include "absl/strings/numbers.h"

#include "core/base/status.h"
#include "core/tensor/errors.h"
#include "server/api/open_inference/infer_call.h"
#include "server/api/open_inference/infer_json.h"
#include "server/http/encoding.h"

namespace torchd {
namespace {

// Requests and replies larger than this are converted off the server's thread.
constexpr size_t kQuickBytes = size_t{32} << 10U;

class RestCall final : public oip::InferCall, public std::enable_shared_from_this<RestCall> {
 public:
  explicit RestCall(std::shared_ptr<HttpExchange> exchange) : exchange_(std::move(exchange)) {}

  void Start(Registry& registry, uint64_t max_body_bytes) {
    HttpRequest& given = exchange_->request;
    const absl::Status decoded = CatchErrors([&]() -> absl::Status {
      MemoryBudget& budget = registry.budget();
      ABSL_RETURN_IF_ERROR(
          Decompress(given, std::min<uint64_t>(max_body_bytes, budget.room_for_requests() / 2)));
      // In the worst case, two bytes of JSON become an eight-byte element, which is then copied.
      size_t json_bytes = 0;
      if (!absl::SimpleAtoi(given.Header(kJsonLengthHeader), &json_bytes))
        json_bytes = given.body.size();
      ABSL_ASSIGN_OR_RETURN(
          const MemoryBudget::Reservation room,
          budget.TryReserve(given.body.size() + (7 * std::min(json_bytes, given.body.size()))));
      return DecodeInfer(given, *this, form_);
    });
    std::string().swap(given.body);
    self_ = shared_from_this();
    decoded.ok() ? registry.Predict(*this) : registry.Refuse(*this, decoded);
    exchange_->OnAbandoned([&registry, weak = weak_from_this()] {
      if (const std::shared_ptr<RestCall> call = weak.lock()) registry.Cancel(*call);
    });
  }

  void Deny(Registry& registry, const absl::Status& reason) {
    self_ = shared_from_this();
    registry.Deny(*this, reason);
  }

 private:
  absl::Status CheckOutputs(std::span<const oip::Tensor> outputs) const override {
    return CheckEncodable(outputs, form_);
  }

  std::string Id() const override {
    return form_.id.value_or(std::string(exchange_->request.Header("x-request-id")));
  }

  void Respond(absl::StatusOr<PredictResponse> response) override {
    size_t bytes = 0;
    for (size_t i = 0; response.ok() && i < response->outputs.size(); ++i) {
      if (const at::Tensor* tensor = response->outputs[i].tensor()) bytes += tensor->nbytes();
    }
    exchange_->Run(
        bytes > kQuickBytes, [self = std::move(self_), response = std::move(response)]() mutable {
          absl::StatusOr<HttpResponse> reply = CatchErrors(
              [&] { return self->Encode(std::exchange(response, absl::CancelledError())); });
          self->exchange_->Reply(reply.ok() ? *std::move(reply) : ErrorResponse(reply.status()));
        });
  }

  absl::StatusOr<HttpResponse> Encode(const absl::StatusOr<PredictResponse>& response) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<oip::Tensor> outputs, TakeOutputs(response.status()));
    return EncodeInfer(request.model, response->version, outputs, form_);
  }

  const std::shared_ptr<HttpExchange> exchange_;
  ReplyForm form_;
  std::shared_ptr<RestCall> self_;  // keeps the call alive until it responds
};

}  // namespace

void StartRestCall(Registry& registry, const Caller& caller,
                   const std::shared_ptr<HttpExchange>& exchange, std::string model,
                   std::string_view version, uint64_t max_body_bytes) {
  const auto call = std::make_shared<RestCall>(exchange);
  call->request.model = std::move(model);
  if (const absl::Status allowed = caller.Check(role::kPredict, call->request.model);
      !allowed.ok()) {
    call->Deny(registry, allowed);
    return;
  }
  oip::ChooseVersion(version, call->request);
  const HttpRequest& given = exchange->request;
  exchange->Run(given.body.size() > kQuickBytes || !given.Header("content-encoding").empty(),
                [call, &registry, max_body_bytes] { call->Start(registry, max_body_bytes); });
}

}  // namespace torchd
