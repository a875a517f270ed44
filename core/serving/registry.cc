#include "core/serving/registry.h"

#include <utility>

#include "core/base/text.h"
#include "core/tensor/allocator.h"
#include "core/tensor/operator_checks.h"

namespace torchd {
namespace {

bool IsAbsent(const Model& model) { return model.status()->state == ModelState::kAbsent; }

}  // namespace

Registry::Registry(Store& store, Options options)
    : options_(std::move(options)),
      unknown_model_observer_(options_.make_observer("")),
      store_(store),
      host_(options_.versions, options_.workers.workers, options_.workers.spare_workers),
      dispatcher_(options_.workers) {
  InstallScopeAllocator();
  InstallOperatorChecks();
}

absl::StatusOr<std::shared_ptr<Model>> Registry::FindOrAdd(const std::string& name,
                                                           ModelState state) {
  ABSL_RETURN_IF_ERROR(CheckModelName(name));
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<Model>& model = models_[name];
  if (model != nullptr) return model;
  auto traffic = std::make_shared<Traffic>();
  traffic->model = name;
  traffic->clock = options_.clock;
  traffic->observer = options_.make_observer(name);
  traffic->judge = [this](std::shared_ptr<LiveVersion> version) {
    judges_.Post([this, version = std::move(version)] {
      if (const auto found = Find(version->version.model); found.ok())
        (*found)->judge().Judge(*version);
    });
  };
  model = std::make_shared<Model>(std::move(traffic), store_, host_, events_, state);
  return model;
}

absl::StatusOr<std::shared_ptr<Model>> Registry::FindToChange(const std::string& name,
                                                              bool even_deleted) {
  ABSL_RETURN_IF_ERROR(store().CheckChangeable());
  if (CheckModelName(name).ok() && !Find(name).ok()) {
    ABSL_ASSIGN_OR_RETURN(const Manifest stored, store().ReadManifest(name));
    if (stored.generation != 0) {
      ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, FindOrAdd(name));
      model->committer().CatchUp().IgnoreError();  // the change may repair the model
    }
  }
  return Find(name, even_deleted);
}

absl::StatusOr<ChangeResult> Registry::Create(const std::string& name, const Change& change,
                                              const ChangeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Model> model, FindOrAdd(name, ModelState::kAbsent));
  absl::StatusOr<ChangeResult> result = model->Commit(change, options);
  model.reset();
  const absl::MutexLock lock(mutex_);
  std::erase_if(models_, [](const auto& entry) {
    return entry.second.use_count() == 1 && IsAbsent(*entry.second) &&
           entry.second->status()->manifest.generation == 0;
  });
  return result;
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(std::string_view name,
                                                      bool even_deleted) const {
  std::shared_ptr<Model> model = Lookup(name);
  if (model != nullptr && (even_deleted || !IsAbsent(*model))) return model;
  std::vector<std::string> names;
  for (const std::shared_ptr<Model>& known : Models()) names.push_back(known->name());
  return NotFound("there is no model ", Quote(name), DidYouMean(name, names),
                  "; the models are: ", QuoteList(names));
}

bool Registry::Has(std::string_view name) const {
  const std::shared_ptr<Model> model = Lookup(name);
  return model != nullptr && !IsAbsent(*model);
}

std::vector<std::shared_ptr<Model>> Registry::Models(bool even_deleted) const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::shared_ptr<Model>> models;
  models.reserve(models_.size());
  for (const auto& [name, model] : models_) {
    if (even_deleted || !IsAbsent(*model)) models.push_back(model);
  }
  return models;
}

std::shared_ptr<Model> Registry::Lookup(std::string_view name) const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = models_.find(name);
  return found != models_.end() ? found->second : nullptr;
}

void Registry::Tend() {
  host_.head_starts().DropIfStalled();
  host_.budget().Refresh();
  dispatcher_.Tend(host_.budget().room_for_requests());
  for (const std::shared_ptr<Model>& model : Models(/*even_deleted=*/true)) {
    model->judge().DropUnusedBaselines();
    if (model->housekeeper().IsDue()) housekeepers_.Post([model] { model->housekeeper().Tidy(); });
    if (model->IsDueForOptimizing())
      housekeepers_.Post([model] { model->committer().OptimizeLate(); });
    if (!model->committer().IsDueForPruning()) continue;
    pruners_.Post([model] {
      // Every change removes the expired versions, and Commit logs a failure.
      const auto nothing = [](Plan&) { return absl::OkStatus(); };
      model->Commit({.action = "retention", .plan = nothing, .is_swap = false}).IgnoreError();
    });
  }
}

void Registry::Predict(PredictCall& call) {
  const PredictRequest& request = call.request;
  if (request.stream != nullptr && request.stream->live_ != nullptr) {
    ContinueStream(call);
    return;
  }
  const std::shared_ptr<Model> model = Lookup(request.model);
  absl::StatusOr<Route> route =
      model != nullptr ? model->RouteFor(request) : NotFound("there is no such model");
  if (!route.ok()) {
    const absl::Status found = Find(request.model).status();
    const bool is_known = found.ok() && model != nullptr;
    Dispatcher::Refuse(call, is_known ? *model->traffic().observer : *unknown_model_observer_,
                       found.ok() ? route.status() : found);
    return;
  }
  if (request.stream != nullptr) {
    if (const absl::Status opened = request.stream->Open(route->version, request.label);
        !opened.ok()) {
      Refuse(call, opened);
      return;
    }
  } else if (const absl::Status adapted = call.Adapt(route->version->version); !adapted.ok()) {
    Dispatcher::Refuse(call, std::move(route->version), adapted);
    return;
  }
  if (route->shadow != nullptr) route->shadow->MaybeCopy(call, dispatcher_);
  dispatcher_.Submit(call, std::move(route->version));
}

void Registry::ContinueStream(PredictCall& call) {
  PredictRequest& request = call.request;
  const std::shared_ptr<LiveVersion>& version = request.stream->live_;
  const std::string asked = std::exchange(request.model, version->version.model);
  if ((asked.empty() || asked == request.model) &&
      (request.label.empty() || request.label == request.stream->label_) &&
      (request.version == 0 || request.version == version->number())) {
    dispatcher_.Submit(call, version);
  } else {
    Refuse(call, InvalidArgument("this stream is on its version ", version->number(),
                                 "; open another for another model or version"));
  }
}

void Registry::Deny(PredictCall& call, const absl::Status& reason) {
  Dispatcher::Refuse(call, *unknown_model_observer_, reason);
}

void Registry::Refuse(PredictCall& call, const absl::Status& reason) {
  if (const Stream* stream = call.request.stream; stream != nullptr && stream->live_ != nullptr)
    call.request.model = stream->live_->traffic->model;
  if (const absl::StatusOr<std::shared_ptr<Model>> model = Find(call.request.model); model.ok()) {
    Dispatcher::Refuse(call, *(*model)->traffic().observer, (*model)->ForModel(reason));
  } else {
    Dispatcher::Refuse(call, *unknown_model_observer_, model.status());
  }
}

}  // namespace torchd
