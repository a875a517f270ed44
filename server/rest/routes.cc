#include "server/rest/routes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/json/json.h"

#include "core/format/json.h"
#include "core/format/text.h"
#include "core/tensor/errors.h"
#include "server/address.h"
#include "server/admin_access.h"
#include "server/http/encoding.h"
#include "server/rest/rest_call.h"

namespace torchd {
namespace {

constexpr size_t kMaxSmallBody = size_t{64} << 10U;

bool Is(std::span<const std::string> path, std::initializer_list<std::string_view> words) {
  return std::ranges::equal(path, words);
}

HttpResponse NoSuchPath(const HttpRequest& request) {
  return ErrorResponse(404, absl::StrCat("there is nothing at ", Quote(request.path),
                                         "; this port serves the Open Inference Protocol, as in "
                                         "/v2/models/NAME/infer, and a status page at /"));
}

HttpResponse WrongMethod(const char* allowed) {
  HttpResponse response = ErrorResponse(405, absl::StrCat("use ", allowed));
  response.headers.emplace_back("Allow", allowed);
  return response;
}

HttpResponse Stopping() { return ErrorResponse(503, "torchd is stopping"); }

HttpResponse Health(std::string_view name, bool passes, std::string_view more = "") {
  return {.status = passes ? 200 : 503,
          .body = absl::StrCat("{", more, "\"", name, "\":", passes ? "true" : "false", "}")};
}

HttpResponse AsResponse(const google::protobuf::Message& message) {
  google::protobuf::json::PrintOptions options;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  options.unquote_int64_if_possible = true;
  HttpResponse response;
  const absl::Status written =
      google::protobuf::json::MessageToJsonString(message, &response.body, options);
  return written.ok() ? response : ErrorResponse(written);
}

template <typename Message>
HttpResponse AsResponse(const absl::StatusOr<Message>& message) {
  return message.ok() ? AsResponse(*message) : ErrorResponse(message.status());
}

// A bare list, which no message can be.
HttpResponse AsIndex(const inference::RepositoryIndexResponse& index) {
  nlohmann::json list = nlohmann::json::array();
  for (const auto& model : index.models()) {
    nlohmann::json entry = {{"name", model.name()}, {"state", model.state()}};
    if (!model.version().empty()) entry["version"] = model.version();
    if (!model.reason().empty()) entry["reason"] = model.reason();
    list.push_back(std::move(entry));
  }
  return {.body = list.dump()};
}

HttpResponse ModelNames(const Registry& registry) {
  std::vector<std::string> names;
  for (const std::shared_ptr<Model>& model : registry.Models()) names.push_back(model->name());
  return {.body = nlohmann::json{{"models", names}}.dump()};
}

absl::StatusOr<nlohmann::json> ObjectIn(const std::string& body) {
  if (body.size() > kMaxSmallBody)
    return absl::InvalidArgumentError("the body is too large; this call takes no files");
  if (absl::StripAsciiWhitespace(body).empty()) return nlohmann::json::object();
  ABSL_ASSIGN_OR_RETURN(nlohmann::json json, ParseJson(body));
  if (!json.is_object())
    return absl::InvalidArgumentError("the body must be a JSON object, or empty");
  return json;
}

absl::Status ChangeModel(const oip::Catalog& catalog, const std::string& model, bool loads,
                         const HttpExchange& exchange) {
  const ChangeOptions options{.abandoned = [&exchange] { return exchange.abandoned(); }};
  if (!loads) return catalog.Unload(model, options);
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json body, ObjectIn(exchange.request.body));
  std::vector<std::string> parameters;
  if (const auto given = body.find("parameters"); given != body.end()) {
    for (const auto& [name, value] : given->items()) parameters.push_back(name);
  }
  return catalog.Load(model, parameters, options);
}

// `work` gives a StatusOr of the reply.
template <typename Work>
std::optional<HttpResponse> ReplyFrom(BackgroundPool& pool, std::shared_ptr<HttpExchange> exchange,
                                      Work work) {
  const bool started = pool.TryStart([exchange = std::move(exchange), work = std::move(work)] {
    absl::StatusOr<HttpResponse> reply = CatchErrors(work);
    exchange->Reply(reply.ok() ? *std::move(reply) : ErrorResponse(reply.status()));
  });
  if (started) return std::nullopt;
  return ErrorResponse(429, "too many calls of this kind are running; try again later");
}

}  // namespace

void Routes::Handle(const std::shared_ptr<HttpExchange>& exchange) {
  if (std::optional<HttpResponse> response = Route(SegmentsOf(exchange->request.path), exchange))
    exchange->Reply(*std::move(response));
}

std::optional<HttpResponse> Routes::Route(Path path,
                                          const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  if (path.size() > 2 && path[0] == "v2") {
    if (path[1] == "models") return RouteModel(path.subspan(2), exchange);
    if (path[1] == "repository") return RouteRepository(path.subspan(2), exchange);
  }
  for (const char* extension : {"systemsharedmemory", "cudasharedmemory", "trace", "logging"}) {
    if (path.size() > 1 && path[0] == "v2" && path[1] == extension)
      return ErrorResponse(501, oip::kMissingExtensions);
  }
  std::optional<HttpResponse> response;
  if (Is(path, {"status.json"})) {
    if (request.method != "GET") return WrongMethod("GET");
    return ReplyFrom(readers_, exchange,
                     [this, is_admin = CheckAdmin(request).ok()]() -> absl::StatusOr<HttpResponse> {
                       return page_.Data(catalog_.ServerReady(), /*with_events=*/is_admin);
                     });
  }
  if (path.size() < 2) response = StatusPage::File(path.empty() ? "" : path[0]);
  if (Is(path, {"v2"})) response = AsResponse(oip::Catalog::ServerMetadata());
  if (Is(path, {"v2", "models"})) response = ModelNames(catalog_.registry());
  if (Is(path, {"v2", "health", "live"})) response = Health("live", true);
  if (Is(path, {"v2", "health", "ready"})) response = Health("ready", catalog_.ServerReady());
  if (!response) return NoSuchPath(request);
  return request.method == "GET" ? response : WrongMethod("GET");
}

std::optional<HttpResponse> Routes::RouteModel(Path path,
                                               const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  const std::string& model = path[0];
  const bool has_version = path.size() > 2 && path[1] == "versions";
  const std::string version = has_version ? path[2] : "";
  const Path rest = path.subspan(has_version ? 3 : 1);
  if (Is(rest, {"infer"})) {
    if (request.method != "POST") return WrongMethod("POST");
    if (is_stopping_) return Stopping();
    StartRestCall(catalog_.registry(), exchange, model, version, options_.max_body_bytes);
    return std::nullopt;
  }
  if (!rest.empty() && !Is(rest, {"ready"}) && !Is(rest, {"config"}) && !Is(rest, {"stats"}))
    return NoSuchPath(request);
  if (request.method != "GET") return WrongMethod("GET");
  if (Is(path, {"stats"})) return AsResponse(catalog_.Statistics("", ""));
  if (rest.empty()) return AsResponse(catalog_.Metadata(model, version));
  if (rest[0] == "config") return AsResponse(catalog_.Config(model, version));
  if (rest[0] == "stats") return AsResponse(catalog_.Statistics(model, version));
  const absl::Status ready = catalog_.ModelReady(model, version);
  if (absl::IsNotFound(ready)) return ErrorResponse(ready);
  return Health("ready", ready.ok(), absl::StrCat(R"("name":)", JsonString(model), ","));
}

std::optional<HttpResponse> Routes::RouteRepository(Path path,
                                                    const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  const bool is_change =
      path.size() == 3 && path[0] == "models" && (path[2] == "load" || path[2] == "unload");
  if (!is_change && !Is(path, {"index"})) return NoSuchPath(request);
  if (request.method != "POST") return WrongMethod("POST");
  if (!is_change) {
    const absl::StatusOr<nlohmann::json> body = ObjectIn(request.body);
    if (!body.ok()) return ErrorResponse(body.status());
    return AsIndex(catalog_.Index(body->contains("ready") && (*body)["ready"] == true));
  }
  if (const absl::Status allowed = CheckAdmin(request); !allowed.ok())
    return ErrorResponse(allowed);
  if (is_stopping_) return Stopping();
  return ReplyFrom(changes_, exchange,
                   [this, exchange, model = path[1],
                    loads = path[2] == "load"]() -> absl::StatusOr<HttpResponse> {
                     ABSL_RETURN_IF_ERROR(ChangeModel(catalog_, model, loads, *exchange));
                     return HttpResponse{.body = "{}"};
                   });
}

absl::Status Routes::CheckAdmin(const HttpRequest& request) const {
  if (!options_.is_loopback && !options_.insecure_admin) return AdminIsOff();
  // Loopback is within reach of any page in the operator's browser. That names its origin in a
  // POST, and a page that has made its own host resolve to loopback still names that host.
  const std::string host = absl::AsciiStrToLower(request.Header("host"));
  const bool has_port = absl::StrContains(host, ':') && !host.ends_with(']');
  const absl::StatusOr<Address> address = Address::Parse(has_port ? host : host + ":80");
  const bool is_local = host.empty() || (address.ok() && address->IsLoopback());
  if (!request.Header("origin").empty())
    return absl::PermissionDeniedError("admin calls are not taken from a web page");
  if (is_local || options_.insecure_admin) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("admin calls must name a loopback Host, not ", Quote(host),
                   ", unless torchd is started with --insecure-admin"));
}

}  // namespace torchd
