// POST /predictions/NAME, as TorchServe's image_classifier and text_classifier answer it.
#include "server/api/tasks/translation.h"

namespace torchd::api {
namespace {

constexpr int64_t kTopClasses = 5;

Replier TranslateTorchServe(TaskRequest& request) {
  request.Use("classify");
  if (request.bytes.empty()) Reject("the body is empty; send an image's or a text's bytes");
  request.Add(request.Takes("image") ? "image" : "text", std::move(request.bytes));
  request.Add("top_k", kTopClasses);
  return [](const TaskReply& reply) {
    nlohmann::ordered_json top;
    // ImageNet has two classes of one name. The better one stays.
    for (const nlohmann::ordered_json all = LabelsAndScores(reply); const auto& each : all[0]) {
      const auto label = each["label"].get<std::string>();
      if (!top.contains(label)) top[label] = each["score"];
    }
    return ToText(top);
  };
}

HttpResponse TorchServeError(const absl::Status& error) {
  HttpResponse response = ErrorResponse(error);
  const char* const type = absl::IsNotFound(error) ? "ModelNotFoundException"
                           : response.status == 429 || response.status == 503
                               ? "ServiceUnavailableException"
                           : response.status >= 500 ? "InternalServerException"
                                                    : "BadRequestException";
  response.body = ToText({{"code", response.status}, {"type", type}, {"message", error.message()}});
  return response;
}

}  // namespace

const TaskRoute kTorchServePredictions{TranslateTorchServe, TorchServeError,
                                       TaskRoute::Body::kBytes};

}  // namespace torchd::api
