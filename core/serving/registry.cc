#include "core/serving/registry.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"
#include "core/tensor/allocator.h"

namespace torchd {

Registry::Registry(Store& store, Options options)
    : options_(std::move(options)),
      unknown_model_observer_(options_.make_observer("")),
      loader_(store, options_.workers.workers),
      dispatcher_(options_.workers) {
  InstallScopeAllocator();
}

absl::StatusOr<std::shared_ptr<Model>> Registry::FindOrAdd(const std::string& name) {
  ABSL_RETURN_IF_ERROR(CheckModelName(name));
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<Model>& model = models_[name];
  if (model == nullptr)
    model = std::make_shared<Model>(name, loader_, options_.make_observer(name));
  return model;
}

absl::StatusOr<std::shared_ptr<Model>> Registry::Find(std::string_view name) const {
  std::vector<std::string> names;
  {
    const absl::ReaderMutexLock lock(mutex_);
    if (const auto found = models_.find(name); found != models_.end()) return found->second;
    for (const auto& [known, model] : models_) names.push_back(known);
  }
  return absl::NotFoundError(absl::StrCat("there is no model ", Quote(name),
                                          DidYouMean(name, names),
                                          "; the models are: ", QuoteList(names)));
}

std::vector<std::shared_ptr<Model>> Registry::Models() const {
  const absl::ReaderMutexLock lock(mutex_);
  std::vector<std::shared_ptr<Model>> models;
  models.reserve(models_.size());
  for (const auto& [name, model] : models_) models.push_back(model);
  return models;
}

void Registry::Predict(PredictCall& call) {
  const PredictRequest& request = call.request;
  if (request.stream != nullptr && request.stream->version_ != nullptr) {
    ContinueStream(call);
    return;
  }
  const absl::StatusOr<std::shared_ptr<Model>> model = Find(request.model);
  if (!model.ok()) {
    Dispatcher::Refuse(call, *unknown_model_observer_, model.status());
    return;
  }
  if (!request.label.empty()) {
    Refuse(call,
           absl::NotFoundError(absl::StrCat("no version has the label ", Quote(request.label))));
    return;
  }
  absl::StatusOr<std::shared_ptr<Version>> version = (*model)->Pick(request.version);
  if (!version.ok()) {
    Dispatcher::Refuse(call, *(*model)->traffic().observer, version.status());
    return;
  }
  if (request.stream != nullptr) {
    if (const absl::Status opened = request.stream->Open(*version); !opened.ok()) {
      Refuse(call, opened);
      return;
    }
  }
  dispatcher_.Submit(call, *std::move(version));
}

void Registry::ContinueStream(PredictCall& call) {
  PredictRequest& request = call.request;
  const std::shared_ptr<Version>& version = request.stream->version_;
  const std::string asked = std::exchange(request.model, version->traffic->model);
  if ((asked.empty() || asked == request.model) && request.label.empty() &&
      (request.version == 0 || request.version == version->record.number)) {
    dispatcher_.Submit(call, version);
  } else {
    Refuse(call, absl::InvalidArgumentError(
                     absl::StrCat("this stream is on its version ", version->record.number,
                                  "; open another for another model or version")));
  }
}

void Registry::Refuse(PredictCall& call, const absl::Status& reason) {
  if (const Stream* stream = call.request.stream; stream != nullptr && stream->version_ != nullptr)
    call.request.model = stream->version_->traffic->model;
  if (const absl::StatusOr<std::shared_ptr<Model>> model = Find(call.request.model); model.ok()) {
    Dispatcher::Refuse(call, *(*model)->traffic().observer,
                       Annotate(reason, absl::StrCat("model ", Quote(call.request.model))));
  } else {
    Dispatcher::Refuse(call, *unknown_model_observer_, model.status());
  }
}

}  // namespace torchd
