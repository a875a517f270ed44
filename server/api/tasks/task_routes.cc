#include "server/api/tasks/task_routes.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/strip.h"

#include "core/store/records.h"
#include "server/api/tasks/model_names.h"
#include "server/api/tasks/task_http_call.h"
#include "server/http/encoding.h"

namespace torchd::api {
namespace {

using Path = TaskRoutes::Path;

// What is left of a path after any "/models/NAME". A route of text-embeddings-inference may be at
// the root too.
struct UnderModel {
  std::string model;
  std::string_view word;
};

std::optional<UnderModel> SplitAtModel(Path path) {
  const bool is_named = path.size() > 1 && path[0] == "models";
  const Path rest = path.subspan(is_named ? 2 : 0);
  if (rest.size() > 1) return std::nullopt;
  return UnderModel{is_named ? path[1] : "", rest.empty() ? std::string_view() : rest[0]};
}

// "/v1/models", or one of them.
bool IsModelListing(Path path) {
  return (path.size() == 2 || path.size() == 3) && IsPath(path.first(2), {"v1", "models"});
}

std::optional<TaskTarget> TargetOf(Path path) {
  if (IsPath(path, {"v1", "embeddings"})) return TaskTarget{&kOpenAiEmbeddings, "embed"};
  if (IsPath(path, {"v1", "rerank"}) || IsPath(path, {"v2", "rerank"}))
    return TaskTarget{&kCohereRerank, "rerank"};
  if ((path.size() == 2 || path.size() == 3) && path[0] == "predictions") {
    // TorchServe's versions are usually written as "1.0".
    return TaskTarget{&kTorchServePredictions, "classify", path[1],
                      std::string(path.size() == 3 ? absl::StripSuffix(path[2], ".0") : "")};
  }
  const std::optional<UnderModel> under = SplitAtModel(path);
  const std::array<std::pair<const char*, TaskTarget>, 5> routes = {{
      {"", {&kHuggingFaceInference, ""}},
      {"embed", {&kTeiEmbed, "embed"}},
      {"rerank", {&kTeiRerank, "rerank"}},
      {"predict", {&kTeiPredict, "classify"}},
      {"tokenize", {&kTeiTokenize, "tokenize"}},
  }};
  for (auto [word, target] : routes) {
    if (!under || under->word != word) continue;
    target.model = under->model;
    return target;
  }
  return std::nullopt;
}

}  // namespace

bool TaskRoutes::Handle(const Caller& caller, Path path,
                        const std::shared_ptr<HttpExchange>& exchange, bool is_stopping) const {
  const std::string& method = exchange->request.method;
  const std::optional<UnderModel> under = SplitAtModel(path);
  if (const bool lists = IsModelListing(path);
      lists || (under && (under->word == "info" || under->word == "health"))) {
    exchange->Reply(method != "GET" ? WrongMethod("GET")
                    : lists         ? ListModels(caller, path.size() == 3 ? path[2] : "")
                                    : Describe(caller, under->model, under->word == "health"));
    return true;
  }
  const std::optional<TaskTarget> target = TargetOf(path);
  if (!target || (path.empty() && method != "POST"))
    return false;  // the status page is at the root
  // `curl -T`, as TorchServe's manual has it, sends a PUT.
  if (method != "POST" && (method != "PUT" || target->route != &kTorchServePredictions)) {
    exchange->Reply(WrongMethod("POST"));
  } else if (is_stopping) {
    exchange->Reply(target->route->refuse(Unavailable("torchd is stopping")));
  } else {
    StartTaskCall(catalog_.registry(), caller, *target, exchange, max_body_bytes_);
  }
  return true;
}

HttpResponse TaskRoutes::Refusal(Path path, const absl::Status& error) {
  if (IsModelListing(path)) return OpenAiError(error);
  const std::optional<TaskTarget> target = TargetOf(path);
  return target ? target->route->refuse(error) : ErrorResponse(error);
}

HttpResponse TaskRoutes::ListModels(const Caller& caller, const std::string& only) const {
  if (const absl::Status known = caller.CheckForSomeModel(role::kAny); !known.ok())
    return OpenAiError(known);
  nlohmann::ordered_json data = nlohmann::ordered_json::array();
  for (const std::shared_ptr<Model>& model : catalog_.registry().Models()) {
    const std::shared_ptr<const ModelStatus> status = model->status();
    if (!caller.May(role::kAny, model->name()) || status->current() == nullptr) continue;
    const auto add = [&](const std::string& id, const Version& version) {
      data.push_back({{"id", id},
                      {"object", "model"},
                      {"created", absl::ToUnixSeconds(TimeIn(version.record.created))},
                      {"owned_by", "torchd"},
                      {"version", version.record.number}});
    };
    add(model->name(), *status->current());
    for (const auto& [label, number] : status->manifest.labels) {
      if (const auto live = status->Resident(number))
        add(model->name() + ":" + label, live->version);
    }
  }
  if (only.empty()) return {.body = ToText({{"object", "list"}, {"data", std::move(data)}})};
  const auto found =
      std::ranges::find_if(data, [&](const auto& each) { return each["id"] == only; });
  return found != data.end() ? HttpResponse{.body = ToText(*found)}
                             : OpenAiError(NotFound("no model ", Quote(only), " is serving"));
}

HttpResponse TaskRoutes::Describe(const Caller& caller, const std::string& name,
                                  bool only_health) const {
  const absl::StatusOr<ModelChoice> choice =
      ChooseModel(catalog_.registry(), caller, role::kAny, name, /*method=*/"");
  if (!choice.ok()) return TeiError(choice.status());
  const auto live = catalog_.Find(caller, choice->model, choice->version);
  if (!live.ok()) return TeiError(live.status());
  const Version& version = (*live)->version;
  const Processing& processing = *version.interface.processing();
  if (only_health) return {.body = "{}"};
  if (!processing.tasks.empty()) return {.body = TeiInfo(version)};
  return TeiError(
      InvalidArgument("it takes no texts or images, because ", processing.WhyMissing()));
}

}  // namespace torchd::api
