#include "server/api/http_routes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/json/json.h"

#include "core/base/json.h"
#include "core/base/status.h"
#include "core/base/text.h"
#include "core/tensor/errors.h"
#include "server/api/open_inference/rest_call.h"
#include "server/http/encoding.h"

namespace torchd {
namespace {

constexpr size_t kMaxSmallBody = size_t{64} << 10U;

HttpResponse NoSuchPath(const HttpRequest& request) {
  return ErrorResponse(404, absl::StrCat("there is nothing at ", Quote(request.path),
                                         "; this port serves the Open Inference Protocol, as in "
                                         "/v2/models/NAME/infer, the other routes that "
                                         "/openapi.json lists, and a status page at /"));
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

// The index is a bare JSON list, which no protobuf message can represent.
HttpResponse AsIndex(const absl::StatusOr<inference::RepositoryIndexResponse>& index) {
  if (!index.ok()) return ErrorResponse(index.status());
  nlohmann::json list = nlohmann::json::array();
  for (const auto& model : index->models()) {
    nlohmann::json entry = {{"name", model.name()}, {"state", model.state()}};
    if (!model.version().empty()) entry["version"] = model.version();
    if (!model.reason().empty()) entry["reason"] = model.reason();
    list.push_back(std::move(entry));
  }
  return {.body = list.dump()};
}

HttpResponse ModelNames(const Registry& registry, const Caller& caller) {
  std::vector<std::string> names;
  for (const std::shared_ptr<Model>& model : registry.Models()) {
    if (caller.May(role::kAny, model->name())) names.push_back(model->name());
  }
  return {.body = nlohmann::json{{"models", names}}.dump()};
}

absl::StatusOr<nlohmann::json> ObjectIn(const std::string& body) {
  if (body.size() > kMaxSmallBody)
    return InvalidArgument("the body is too large; this call takes no files");
  if (absl::StripAsciiWhitespace(body).empty()) return nlohmann::json::object();
  ABSL_ASSIGN_OR_RETURN(nlohmann::json json, ParseJson(body));
  if (!json.is_object()) return InvalidArgument("the body must be a JSON object, or empty");
  return json;
}

absl::Status ChangeModel(const oip::Catalog& catalog, const Caller& caller,
                         const std::string& model, bool loads, const HttpExchange& exchange) {
  const ChangeOptions options{.author = caller.Author(),
                              .abandoned = [&exchange] { return exchange.abandoned(); }};
  if (!loads) return catalog.Unload(model, options);
  ABSL_ASSIGN_OR_RETURN(const nlohmann::json body, ObjectIn(exchange.request.body));
  std::vector<std::string> parameters;
  if (const auto given = body.find("parameters"); given != body.end()) {
    for (const auto& [name, value] : given->items()) parameters.push_back(name);
  }
  return catalog.Load(model, parameters, options);
}

// A browser can send a token only as a password.
std::string PasswordAsToken(std::string_view authorization) {
  constexpr std::string_view kScheme = "Basic ";
  std::string pair;
  if (!absl::StartsWithIgnoreCase(authorization, kScheme) ||
      !absl::Base64Unescape(authorization.substr(kScheme.size()), &pair))
    return std::string(authorization);
  return "Bearer " + pair.substr(pair.find(':') + 1);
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

std::optional<HttpResponse> Routes::Probe(const oip::Catalog& catalog, const HttpRequest& request) {
  if (!absl::StrContains(request.path, "health") && !absl::StrContains(request.path, "ping"))
    return std::nullopt;
  const std::vector<std::string> path = SegmentsOf(request.path);
  const bool asks_live = IsPath(path, {"v2", "health", "live"});
  // The probes of TorchServe and of text-embeddings-inference.
  const bool is_foreign = IsPath(path, {"ping"}) || IsPath(path, {"health"});
  if (!asks_live && !is_foreign && !IsPath(path, {"v2", "health", "ready"})) return std::nullopt;
  if (request.method != "GET") return WrongMethod("GET");
  const bool passes = asks_live || catalog.ServerReady();
  if (!is_foreign) return Health(path[2], passes);
  return HttpResponse{.status = passes ? 200 : 503,
                      .body = passes ? R"({"status":"Healthy"})" : R"({"status":"Unhealthy"})"};
}

std::optional<HttpResponse> Routes::Screen(const HttpRequest& head) const {
  if (!access_.guards_inference()) return std::nullopt;
  const Roles needed = head.path.starts_with("/v2/repository/models/") ? role::kAdmin : role::kAny;
  const absl::Status known = Identify(head).CheckForSomeModel(needed);
  if (known.ok()) return std::nullopt;
  return api::TaskRoutes::Refusal(SegmentsOf(head.path), known);
}

Caller Routes::Identify(const HttpRequest& request) const {
  // A browser sends its password with any page's requests, so only the status page's own count.
  const bool is_for_page =
      !request.path.starts_with("/v2") &&
      (request.method == "GET" ||
       request.Header("origin").ends_with(absl::StrCat("//", request.Header("host"))));
  const std::string_view given = request.Header("authorization");
  const std::string authorization = is_for_page ? PasswordAsToken(given) : std::string(given);
  return access_.Identify({authorization, request.certificate, request.peer,
                           request.Header("origin"), request.Header("host")});
}

std::optional<HttpResponse> Routes::Route(Path path,
                                          const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  if (std::optional<HttpResponse> health = Probe(catalog_, request)) return health;
  const Caller caller = Identify(request);
  if (tasks_.Handle(caller, path, exchange, is_stopping_)) return std::nullopt;
  if (path.empty() || path[0] != "v2") return RoutePage(caller, path, exchange);
  if (path.size() > 2 && path[1] == "models") return RouteModel(caller, path.subspan(2), exchange);
  if (path.size() > 2 && path[1] == "repository")
    return RouteRepository(caller, path.subspan(2), exchange);
  for (const char* extension : {"systemsharedmemory", "cudasharedmemory", "trace", "logging"}) {
    if (path.size() > 1 && path[1] == extension) return ErrorResponse(501, oip::kMissingExtensions);
  }
  if (path.size() > 1 && !IsPath(path, {"v2", "models"})) return NoSuchPath(request);
  if (request.method != "GET") return WrongMethod("GET");
  if (const absl::Status known = caller.CheckForSomeModel(role::kAny); !known.ok())
    return ErrorResponse(known);
  return path.size() == 1 ? AsResponse(oip::Catalog::ServerMetadata())
                          : ModelNames(catalog_.registry(), caller);
}

std::optional<HttpResponse> Routes::RoutePage(const Caller& caller, Path path,
                                              const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  std::optional<HttpResponse> file;
  if (path.size() < 2) file = StatusPage::File(path.empty() ? "" : path[0]);
  if (!file && !IsPath(path, {"status.json"})) return NoSuchPath(request);
  if (request.method != "GET") return WrongMethod("GET");

  // The description of the API says nothing about any model.
  if (const absl::Status allowed = IsPath(path, {"openapi.json"})
                                       ? caller.CheckForSomeModel(role::kAny)
                                       : caller.Check(role::kAny, "");
      !allowed.ok()) {
    HttpResponse refusal = ErrorResponse(allowed);
    if (absl::IsUnauthenticated(allowed))
      refusal.headers = {
          {"WWW-Authenticate", R"(Basic realm="torchd: give a token as the password")"}};
    return refusal;
  }
  if (file) return file;
  return ReplyFrom(
      readers_, exchange,
      [this, with_events = caller.May(role::kOperate, "")]() -> absl::StatusOr<HttpResponse> {
        return page_.Data(catalog_.ServerReady(), with_events);
      });
}

std::optional<HttpResponse> Routes::RouteModel(const Caller& caller, Path path,
                                               const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  const std::string& model = path[0];
  const bool has_version = path.size() > 2 && path[1] == "versions";
  const std::string version = has_version ? path[2] : "";
  const Path rest = path.subspan(has_version ? 3 : 1);
  if (IsPath(rest, {"infer"})) {
    if (request.method != "POST") return WrongMethod("POST");
    if (is_stopping_) return Stopping();
    StartRestCall(catalog_.registry(), caller, exchange, model, version, max_body_bytes_);
    return std::nullopt;
  }
  if (!rest.empty() && !IsPath(rest, {"ready"}) && !IsPath(rest, {"config"}) &&
      !IsPath(rest, {"stats"}))
    return NoSuchPath(request);
  if (request.method != "GET") return WrongMethod("GET");
  if (IsPath(path, {"stats"})) return AsResponse(catalog_.Statistics(caller, "", ""));
  if (rest.empty()) return AsResponse(catalog_.Metadata(caller, model, version));
  if (rest[0] == "config") return AsResponse(catalog_.Config(caller, model, version));
  if (rest[0] == "stats") return AsResponse(catalog_.Statistics(caller, model, version));
  const absl::Status ready = catalog_.Find(caller, model, version).status();
  if (absl::IsNotFound(ready) || !caller.May(role::kAny, model)) return ErrorResponse(ready);
  return Health("ready", ready.ok(), absl::StrCat(R"("name":)", JsonString(model), ","));
}

std::optional<HttpResponse> Routes::RouteRepository(const Caller& caller, Path path,
                                                    const std::shared_ptr<HttpExchange>& exchange) {
  const HttpRequest& request = exchange->request;
  const bool is_change =
      path.size() == 3 && path[0] == "models" && (path[2] == "load" || path[2] == "unload");
  if (!is_change && !IsPath(path, {"index"})) return NoSuchPath(request);
  if (request.method != "POST") return WrongMethod("POST");
  if (!is_change) {
    const absl::StatusOr<nlohmann::json> body = ObjectIn(request.body);
    if (!body.ok()) return ErrorResponse(body.status());
    return AsIndex(catalog_.Index(caller, body->contains("ready") && (*body)["ready"] == true));
  }
  if (const absl::Status allowed = caller.Check(role::kAdmin, path[1]); !allowed.ok())
    return ErrorResponse(allowed);
  if (is_stopping_) return Stopping();
  return ReplyFrom(changes_, exchange,
                   [this, caller, exchange, model = path[1],
                    loads = path[2] == "load"]() -> absl::StatusOr<HttpResponse> {
                     ABSL_RETURN_IF_ERROR(ChangeModel(catalog_, caller, model, loads, *exchange));
                     return HttpResponse{.body = "{}"};
                   });
}

}  // namespace torchd
