#include "client/cli/commands.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "client/cli/inputs.h"
#include "client/cli/progress_bar.h"
#include "client/cli/report.h"
#include "client/cpp/client.h"
#include "core/format/text.h"
#include "proto/values.h"

namespace torchd::cli {
namespace {

using client::Client;

absl::StatusOr<v1::PredictResponse> Predict(const Client& client, const Invocation& given) {
  ABSL_ASSIGN_OR_RETURN(const v1::GetModelResponse model,
                        client.GetModel(given.model, given.version));
  v1::MethodInfo method;
  for (const v1::MethodInfo& candidate : model.methods()) {
    if (!given.method.empty() && candidate.name() != given.method) continue;
    method = candidate;
    break;
  }
  v1::PredictRequest request;
  request.set_model(given.model);
  request.set_version(given.version);
  request.set_method(given.method);
  if (!method.problem().empty()) return client.Predict(request);  // for the server's reason
  for (const std::string& input : given.inputs) {
    const size_t equals = input.find('=');
    ABSL_ASSIGN_OR_RETURN(const PlainValues values,
                          ParseInput(input.substr(0, equals), input.substr(equals + 1), method));
    for (const NamedPlainValue& value : values) *request.add_inputs() = ToProto(value);
  }
  for (const std::string& assignment : given.kinds) {
    const std::string name = assignment.substr(0, assignment.find('='));
    const auto input = std::ranges::find(*request.mutable_inputs(), name, &v1::Value::name);
    if (input == request.mutable_inputs()->end() || !input->has_tensor())
      return absl::InvalidArgumentError(
          absl::StrCat("--kind: no tensor ", Quote(name), " is given"));
    input->mutable_tensor()->set_kind(assignment.substr(name.size() + 1));
  }
  return client.Predict(request);
}

absl::StatusOr<v1::Change> Change(const Client& client, const Invocation& given,
                                  const client::Progress& progress) {
  client::ChangeOptions options{.request_id = given.request_id};
  if (given.if_current >= 0) options.if_current = given.if_current;
  if (given.command == "load") return client.Load(given.model, options);
  if (given.command == "unload") return client.Unload(given.model, options);
  if (given.command == "activate") return client.Activate(given.model, given.version, options);
  if (given.command == "rollback") return client.Rollback(given.model, options);
  if (given.command == "resume") return client.Resume(given.model, options);
  return client.Push(given.model, given.path,
                     {.change = options, .automatic = given.automatic, .progress = progress});
}

}  // namespace

absl::StatusOr<std::string> Run(const Invocation& given) {
  const Client client = Client(given.server).WithTimeout(given.timeout);
  ProgressBar bar;
  const client::Progress progress = [&](uint64_t done, uint64_t total) { bar.Update(done, total); };
  const auto report = [&](const auto& reply,
                          const auto&... context) -> absl::StatusOr<std::string> {
    if (!reply.ok()) return reply.status();
    if (given.json) return AsJson(*reply);
    return ForPeople(*reply, context...);
  };
  if (given.command == "list") return report(client.ListModels());
  if (given.command == "describe") return report(client.GetModel(given.model, given.version));
  if (given.command == "versions") return report(client.ListVersions(given.model));
  if (given.command == "predict") return report(Predict(client, given));
  if (given.command == "inspect") return report(client.Inspect(given.model, given.version));
  if (given.command == "export")
    return report(client.Export(given.model, given.path, {given.version, progress}));
  if (given.command == "pull")
    return report(client.Pull(given.model, given.path, {given.version, progress}));
  return report(Change(client, given, progress), given.command);
}

}  // namespace torchd::cli
