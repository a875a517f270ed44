#include "server/api/open_inference/catalog.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "server/api/open_inference/infer_call.h"
#include "server/api/open_inference/metadata.h"

namespace torchd::oip {
namespace {

// In order of number.
std::vector<std::shared_ptr<LiveVersion>> Answering(const Model& model) {
  std::vector<std::shared_ptr<LiveVersion>> versions = model.status()->resident;
  std::ranges::sort(versions, {}, &LiveVersion::number);
  return versions;
}

inference::ModelStatistics StatisticsOf(const LiveVersion& live) {
  const VersionTotals& totals = live.totals;
  inference::ModelStatistics statistics;
  statistics.set_name(live.version.model);
  statistics.set_version(absl::StrCat(live.number()));
  statistics.set_last_inference(totals.last_request_ms);
  statistics.set_inference_count(totals.rows);
  statistics.set_execution_count(totals.runs);
  const auto set = [](inference::StatisticDuration* duration, int64_t count, int64_t ns) {
    duration->set_count(count);
    duration->set_ns(std::max<int64_t>(ns, 0));
  };
  const int64_t answered = totals.answered;
  const int64_t queue_ns = totals.queue_ns;
  const int64_t run_ns = totals.run_ns;
  inference::InferStatistics& times = *statistics.mutable_inference_stats();
  set(times.mutable_success(), answered, queue_ns + run_ns);
  set(times.mutable_fail(), totals.failed, totals.failed_ns);
  set(times.mutable_queue(), answered, queue_ns);
  set(times.mutable_compute_infer(), answered, run_ns);
  // Joining and splitting a batch count as part of its run, and there is no cache.
  set(times.mutable_compute_input(), answered, 0);
  set(times.mutable_compute_output(), answered, 0);
  set(times.mutable_cache_hit(), 0, 0);
  set(times.mutable_cache_miss(), 0, 0);
  return statistics;
}

}  // namespace

inference::ServerMetadataResponse Catalog::ServerMetadata() {
  inference::ServerMetadataResponse metadata;
  metadata.set_name("torchd");
  metadata.set_version(TORCHD_VERSION);
  for (const char* extension : {"binary_tensor_data", "classification", "model_configuration",
                                "model_repository", "statistics"})
    metadata.add_extensions(extension);
  return metadata;
}

absl::StatusOr<std::shared_ptr<LiveVersion>> Catalog::Find(const Caller& caller,
                                                           std::string_view model,
                                                           std::string_view version) const {
  ABSL_RETURN_IF_ERROR(caller.Check(role::kAny, model));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> found, registry_.Find(model));
  PredictRequest request;
  ChooseVersion(version, request);
  // Ask by number, so as not to advance the canary's traffic split.
  if (request.label.empty() && request.version == 0)
    request.version = found->status()->manifest.current();
  absl::StatusOr<Route> route = found->RouteFor(request);
  // The current version may have just changed.
  if (!route.ok() && version.empty()) route = found->RouteFor({});
  ABSL_RETURN_IF_ERROR(route.status());
  return std::move(route->version);
}

absl::StatusOr<inference::ModelMetadataResponse> Catalog::Metadata(const Caller& caller,
                                                                   std::string_view model,
                                                                   std::string_view version) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<LiveVersion> found, Find(caller, model, version));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> owner, registry_.Find(model));
  inference::ModelMetadataResponse metadata = MetadataOf(*found);
  for (const auto& listed : version.empty() ? Answering(*owner) : std::vector{found})
    metadata.add_versions(absl::StrCat(listed->number()));
  return metadata;
}

absl::StatusOr<inference::ModelConfig> Catalog::Config(const Caller& caller, std::string_view model,
                                                       std::string_view version) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<LiveVersion> found, Find(caller, model, version));
  return ConfigOf(*found);
}

absl::StatusOr<inference::ModelStatisticsResponse> Catalog::Statistics(
    const Caller& caller, std::string_view model, std::string_view version) const {
  ABSL_RETURN_IF_ERROR(caller.CheckForSomeModel(role::kAny));
  inference::ModelStatisticsResponse response;
  if (!model.empty()) {
    ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<LiveVersion> found, Find(caller, model, version));
    if (!version.empty()) {
      *response.add_model_stats() = StatisticsOf(*found);
      return response;
    }
  }
  for (const std::shared_ptr<Model>& each : registry_.Models()) {
    if (model.empty() ? !caller.May(role::kAny, each->name()) : each->name() != model) continue;
    for (const auto& answering : Answering(*each))
      *response.add_model_stats() = StatisticsOf(*answering);
  }
  return response;
}

absl::StatusOr<inference::RepositoryIndexResponse> Catalog::Index(const Caller& caller,
                                                                  bool only_ready) const {
  ABSL_RETURN_IF_ERROR(caller.CheckForSomeModel(role::kAny));
  inference::RepositoryIndexResponse index;
  for (const std::shared_ptr<Model>& model : registry_.Models()) {
    if (!caller.May(role::kAny, model->name())) continue;
    const std::shared_ptr<const ModelStatus> status = model->status();
    const auto add = [&](int64_t number, const char* state, std::string_view reason) {
      if (only_ready && !reason.empty()) return;
      inference::RepositoryIndexResponse::ModelIndex& entry = *index.add_models();
      entry.set_name(model->name());
      if (number != 0) entry.set_version(absl::StrCat(number));
      entry.set_state(state);
      entry.set_reason(Printable(reason));
    };
    if (status->state != ModelState::kServing) {
      add(status->manifest.current(),
          status->state == ModelState::kLoading ? "LOADING" : "UNAVAILABLE",
          status->state == ModelState::kUnloaded ? "unloaded" : status->WhyNotServing().message());
      continue;
    }
    for (const int64_t number : status->manifest.versions) {
      const bool answers = status->Resident(number) != nullptr;
      add(number, answers ? "READY" : "UNAVAILABLE", answers ? "" : "unloaded");
    }
  }
  return index;
}

absl::Status Catalog::Load(const std::string& model, std::span<const std::string> parameters,
                           const ChangeOptions& options) const {
  for (const std::string& name : parameters) {
    if (name != "config" && !name.starts_with("file:")) continue;
    return Unimplemented("the parameter ", Quote(name),
                         " is not supported; change the model's folder ",
                         "and load it, or use `torchctl push`");
  }
  ABSL_ASSIGN_OR_RETURN(const ChangeResult result, repository_.Load(model, nullptr, options));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> loaded, registry_.Find(model));
  // The protocol has no room for notes, and its clients take success to mean the folder's files.
  const std::string problem = loaded->status()->problem;
  if (problem.empty()) return absl::OkStatus();
  return loaded->ForModel(FailedPrecondition(problem, "; version ", result.version, " is serving"));
}

absl::Status Catalog::Unload(const std::string& model, const ChangeOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> found, registry_.FindToChange(model));
  return found->Commit(changes::Unload(), options).status();
}

}  // namespace torchd::oip
