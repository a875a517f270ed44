#include "server/api/open_inference/rest_call.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"

#include "server/api/http_call.h"
#include "server/api/open_inference/infer_call.h"
#include "server/api/open_inference/infer_json.h"

namespace torchd {
namespace {

class RestCall final : public HttpCall<oip::InferCall> {
 public:
  using HttpCall::HttpCall;

 private:
  absl::Status Decode(const HttpRequest& given) override {
    // In the worst case, two bytes of JSON become an eight-byte element, which is then copied.
    size_t json_bytes = 0;
    if (!absl::SimpleAtoi(given.Header(kJsonLengthHeader), &json_bytes))
      json_bytes = given.body.size();
    ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room,
                          registry().budget().TryReserve(
                              given.body.size() + (7 * std::min(json_bytes, given.body.size()))));
    return DecodeInfer(given, *this, form_);
  }

  absl::Status CheckOutputs(std::span<const oip::Tensor> outputs) const override {
    return CheckEncodable(outputs, form_);
  }

  std::string Id() const override { return form_.id.value_or(HttpCall::Id()); }

  absl::StatusOr<HttpResponse> Encode(const absl::StatusOr<PredictResponse>& response) override {
    ABSL_ASSIGN_OR_RETURN(const std::vector<oip::Tensor> outputs, TakeOutputs(response.status()));
    return EncodeInfer(request.model, response->version, outputs, form_);
  }

  ReplyForm form_;
};

}  // namespace

void StartRestCall(Registry& registry, const Caller& caller,
                   const std::shared_ptr<HttpExchange>& exchange, std::string model,
                   std::string_view version, uint64_t max_body_bytes) {
  const auto call = std::make_shared<RestCall>(registry, exchange);
  call->request.model = std::move(model);
  if (const absl::Status allowed = caller.Check(role::kPredict, call->request.model); !allowed.ok())
    return call->Deny(allowed);
  oip::ChooseVersion(version, call->request);
  call->Start(max_body_bytes);
}

}  // namespace torchd
