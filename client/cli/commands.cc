#include "client/cli/commands.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

#include "client/cli/completion.h"
#include "client/cli/inputs.h"
#include "client/cli/json_report.h"
#include "client/cli/report.h"
#include "client/cli/rollout_report.h"
#include "core/base/text.h"
#include "proto/values.h"

namespace torchd::cli {
namespace {

using client::Client;

// Draws on standard error if that is a terminal, and erases itself at the end.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() {
    if (drawn_ != absl::InfinitePast()) std::cerr << kEraseLine;
  }

  void Update(uint64_t done, uint64_t total) {
    const absl::Time now = absl::Now();
    if (isatty(STDERR_FILENO) == 0 || (done < total && now - drawn_ < absl::Milliseconds(100)))
      return;
    drawn_ = now;
    total = std::max({total, done, uint64_t{1}});
    const double rate =
        static_cast<double>(done) / std::max(absl::ToDoubleSeconds(now - start_), 1e-3);
    std::cerr << kEraseLine
              << absl::StrFormat("[%-*s] %3d%%  %s of %s  %s/s", kWidth,
                                 std::string(kWidth * done / total, '='), 100 * done / total,
                                 HumanBytes(done), HumanBytes(total),
                                 HumanBytes(static_cast<uint64_t>(rate)));
  }

 private:
  static constexpr std::string_view kEraseLine = "\r\x1b[K";
  static constexpr uint64_t kWidth = 24;

  const absl::Time start_ = absl::Now();
  absl::Time drawn_ = absl::InfinitePast();
};

// Nothing for a label, and 0 for the current version.
std::optional<int64_t> NumberIn(const std::string& version) {
  int64_t number = 0;
  if (version.empty() || absl::SimpleAtoi(version, &number)) return number;
  return std::nullopt;
}

absl::StatusOr<v1::GetModelResponse> GetModel(const Client& client, const std::string& model,
                                              const std::string& version) {
  const std::optional<int64_t> number = NumberIn(version);
  return number ? client.GetModel(model, *number) : client.GetModel(model, version);
}

absl::StatusOr<int64_t> Resolve(const Client& client, const std::string& model,
                                const std::string& version) {
  if (const std::optional<int64_t> number = NumberIn(version)) return *number;
  ABSL_ASSIGN_OR_RETURN(const v1::GetModelResponse labelled, client.GetModel(model, version));
  return labelled.version().version();
}

absl::StatusOr<v1::PredictResponse> Predict(const Client& client, const Invocation& given) {
  ABSL_ASSIGN_OR_RETURN(const v1::GetModelResponse model,
                        GetModel(client, given.model, given.version));
  const v1::MethodInfo method = MethodFor(model, given.method, given.inputs);
  v1::PredictRequest request;
  request.set_model(given.model);
  const std::optional<int64_t> number = NumberIn(given.version);
  number ? request.set_version(*number) : request.set_label(given.version);
  request.set_routing_key(given.routing_key);
  request.set_priority(given.priority);
  request.set_request_id(given.change.request_id);
  request.set_method(given.method);
  request.mutable_outputs()->Assign(given.outputs.begin(), given.outputs.end());
  // If the method cannot be called, the server says why.
  if (method.name().empty() || !method.problem().empty()) return client.Predict(request);
  ABSL_ASSIGN_OR_RETURN(const PlainValues values, ParseInputs(given.inputs, method));
  for (const NamedPlainValue& value : values) *request.add_inputs() = ToProto(value);
  for (const std::string& assignment : given.kinds) {
    const std::string name = assignment.substr(0, assignment.find('='));
    const auto input = std::ranges::find(*request.mutable_inputs(), name, &v1::Value::name);
    if (input == request.mutable_inputs()->end() || !input->has_tensor())
      return InvalidArgument("--kind: no tensor ", Quote(name), " is given");
    input->mutable_tensor()->set_kind(assignment.substr(name.size() + 1));
  }
  return client.Predict(request);
}

absl::StatusOr<v1::Change> Change(const Client& client, const Invocation& given, int64_t version,
                                  const client::Progress& progress) {
  const std::string& model = given.model;
  const client::ChangeOptions& options = given.change;
  const double percent = given.percent.value_or(0);
  if (given.command == "load") return client.Load(model, options);
  if (given.command == "unload") return client.Unload(model, options);
  if (given.command == "delete") return client.Delete(model, options);
  if (given.command == "activate") return client.Activate(model, version, options);
  if (given.command == "rollback") return client.Rollback(model, options);
  if (given.command == "resume") return client.Resume(model, options);
  if (given.command == "label") return client.Label(model, given.label, version, options);
  if (given.command == "canary") return client.Canary(model, version, percent, options);
  if (given.command == "shadow") return client.Shadow(model, version, percent, options);
  client::PushOptions push = given.push;
  push.change = options;
  push.base_version = version;
  push.progress = progress;
  return given.create ? client.Create(model, given.path, push)
                      : client.Push(model, given.path, push);
}

absl::Status AwaitMembers(const Client& client, const Invocation& given, v1::Change& change) {
  const absl::StatusOr<v1::GetFleetResponse> fleet = client.AwaitFleet(change, given.wait_timeout);
  ABSL_RETURN_IF_ERROR(Annotate(fleet.status(), "the change is stored, but the wait has failed"));
  ABSL_ASSIGN_OR_RETURN(*change.add_notes(), CheckArrival(change, *fleet));
  return absl::OkStatus();
}

absl::Status Watch(const Client& client, const Invocation& given) {
  return client.Watch(given.watch, [&](const v1::Event& event) {
    std::cout << (given.json ? AsJson(event).value_or("") : ForPeople(event)) << std::flush;
    return std::cout.good();
  });
}

}  // namespace

absl::StatusOr<std::string> Run(const Invocation& given) {
  if (given.command == "completion") return std::string(CompletionScript(given.shell));
  ABSL_ASSIGN_OR_RETURN(const Client patient, Connect(given.endpoint));
  const Client client = patient.WithTimeout(given.timeout);
  ProgressBar bar;
  const client::Progress progress = [&](uint64_t done, uint64_t total) { bar.Update(done, total); };
  const auto report = [&](const auto& reply,
                          const auto&... context) -> absl::StatusOr<std::string> {
    if (!reply.ok()) return reply.status();
    if (given.json) return AsJson(*reply);
    return ForPeople(*reply, context...);
  };
  const std::string& command = given.command;
  if (command == "list") return report(client.ListModels());
  if (command == "fleet") return report(client.GetFleet());
  if (command == "memory") return report(client.GetMemory());
  if (command == "describe") return report(GetModel(client, given.model, given.version));
  if (command == "versions") return report(client.ListVersions(given.model));
  if (command == "predict") return report(Predict(client, given));
  if (command == "watch") {
    ABSL_RETURN_IF_ERROR(Watch(client, given));
    return "";
  }
  if ((command == "canary" || command == "shadow") && given.version.empty() && !given.off)
    return report(client.ListVersions(given.model), given);

  ABSL_ASSIGN_OR_RETURN(const int64_t version, Resolve(client, given.model, given.version));
  if (command == "inspect") return report(client.Inspect(given.model, version));
  if (command == "diff") {
    ABSL_ASSIGN_OR_RETURN(const int64_t after, Resolve(client, given.model, given.other_version));
    return report(client.Diff(given.model, version, after));
  }
  const client::PullOptions pull{version, given.pull.fitted, given.pull.tensors, progress};
  if (command == "export") return report(client.Export(given.model, given.path, pull));
  if (command == "pull") return report(client.Pull(given.model, given.path, pull));
  absl::StatusOr<v1::Change> change = Change(client, given, version, progress);
  if (change.ok() && given.wait && !change->dry_run()) {
    ABSL_RETURN_IF_ERROR(AwaitMembers(client, given, *change));
  }
  return report(change, given);
}

}  // namespace torchd::cli
