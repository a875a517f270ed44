#include "server/api/tasks/task_http_call.h"

#include <algorithm>
#include <utility>

#include "core/processing/image/decode.h"
#include "server/api/http_call.h"
#include "server/api/open_inference/infer_call.h"
#include "server/api/open_inference/outline.h"
#include "server/api/tasks/model_names.h"

namespace torchd::api {
namespace {

// The body's text is in the JSON's tree, and then in the call's inputs, beside any echo of it.
constexpr uint64_t kCopiesOfBody = 4;

class TaskHttpCall final : public HttpCall<PredictCall> {
 public:
  TaskHttpCall(Registry& registry, std::shared_ptr<HttpExchange> exchange, Caller caller,
               TaskTarget target)
      : HttpCall(registry, std::move(exchange)),
        caller_(std::move(caller)),
        target_(std::move(target)) {}

 private:
  absl::Status Decode(const HttpRequest& given) override {
    std::string name = target_.model;
    if (!name.empty()) {
      ABSL_RETURN_IF_ERROR(Choose(name));
    }
    ABSL_ASSIGN_OR_RETURN(room_, registry().budget().TryReserve(kCopiesOfBody * given.body.size()));
    ABSL_RETURN_IF_ERROR(ReadBody(given));
    if (const nlohmann::json& model = JsonAt(json_, "model");
        !model.is_null() && !model.is_string())
      return InvalidArgument("'model' must be a string");
    if (name.empty()) {
      ABSL_RETURN_IF_ERROR(Choose(JsonOr<std::string>(json_, "model", "")));
    }
    request.routing_key = given.Header("torchd-routing-key");
    if (request.routing_key.empty()) request.routing_key = JsonOr<std::string>(json_, "user", "");
    return absl::OkStatus();
  }

  absl::Status Choose(const std::string& name) {
    ABSL_ASSIGN_OR_RETURN(const ModelChoice choice,
                          ChooseModel(registry(), caller_, role::kPredict, name, target_.method));
    request.model = choice.model;
    oip::ChooseVersion(target_.version.empty() ? choice.version : target_.version, request);
    return absl::OkStatus();
  }

  absl::Status ReadBody(const HttpRequest& given) {
    const TaskRoute& route = *target_.route;
    for (const char* name : {"data", "body"}) {
      if (route.body != TaskRoute::Body::kBytes) break;
      if (std::optional<std::string> field = FormFieldIn(given, name)) {
        bytes_ = *std::move(field);
        return absl::OkStatus();
      }
    }
    if (route.body != TaskRoute::Body::kJson) {
      ABSL_ASSIGN_OR_RETURN(const std::string_view file, FileIn(given));
      if (route.body == TaskRoute::Body::kBytes || LooksLikeImage(file) ||
          given.Header("content-type").starts_with("image/")) {
        bytes_ = file;
        return absl::OkStatus();
      }
    }
    if (route.screen != nullptr) route.screen(given.body);
    ABSL_ASSIGN_OR_RETURN(RequestOutline outline, OutlineOf(given.body));
    json_ = std::move(outline.json);
    return json_.is_object() ? absl::OkStatus() : InvalidArgument("the body must be a JSON object");
  }

  absl::Status Adapt(const Version& version) override {
    const MemoryBudget::Reservation room = std::move(room_);
    return CatchErrors([&] {
      TaskRequest given(std::move(json_), std::move(bytes_), version, request);
      replier_ = target_.route->translate(given);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<HttpResponse> Encode(const absl::StatusOr<PredictResponse>& response) override {
    ABSL_RETURN_IF_ERROR(response.status());
    const TaskReply reply(request.model, Id(), *response);
    HttpResponse encoded{.body = replier_(reply)};
    encoded.headers.emplace_back("Torchd-Version", absl::StrCat(response->version));
    if (const auto cut = std::ranges::count(reply.Elements<bool>("truncated"), true); cut > 0)
      encoded.headers.emplace_back("Torchd-Truncated", absl::StrCat(cut));
    return WithId(std::move(encoded));
  }

  HttpResponse Refusal(const absl::Status& error) const override {
    return WithId(target_.route->refuse(error));
  }

  HttpResponse WithId(HttpResponse response) const {
    if (std::string id = Id(); !id.empty())
      response.headers.emplace_back("X-Request-Id", std::move(id));
    return response;
  }

  const Caller caller_;
  const TaskTarget target_;
  // The body, until the version is known.
  MemoryBudget::Reservation room_;
  nlohmann::json json_;
  std::string bytes_;
  Replier replier_;
};

}  // namespace

void StartTaskCall(Registry& registry, const Caller& caller, const TaskTarget& target,
                   const std::shared_ptr<HttpExchange>& exchange, uint64_t max_body_bytes) {
  std::make_shared<TaskHttpCall>(registry, exchange, caller, target)->Start(max_body_bytes);
}

}  // namespace torchd::api
