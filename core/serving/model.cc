// What can be asked of a model. Its changes are in changes.cc and swap.cc.
#include "core/serving/model.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/checkpoint/annotations.h"
#include "core/format/text.h"
#include "core/serving/activation.h"

namespace torchd {

std::shared_ptr<Version> ModelStatus::Resident(int64_t number) const {
  for (const std::shared_ptr<Version>& version : resident) {
    if (version->record.number == number) return version;
  }
  return nullptr;
}

absl::Status ModelStatus::WhyNotServing() const {
  if (state == ModelState::kLoading) return absl::UnavailableError("it is still loading");
  if (state == ModelState::kUnloaded)
    return absl::FailedPreconditionError("it is unloaded; `torchctl load` brings it back");
  return absl::FailedPreconditionError(absl::StrCat("it failed to load: ", problem));
}

Model::Model(std::string name, VersionLoader& loader, std::shared_ptr<ModelObserver> observer)
    : loader_(loader),
      traffic_(std::make_shared<Traffic>()),
      status_(std::make_shared<ModelStatus>()) {
  traffic_->model = std::move(name);
  traffic_->observer = std::move(observer);
}

std::shared_ptr<const ModelStatus> Model::status() const {
  const absl::ReaderMutexLock lock(status_mutex_);
  return status_;
}

absl::StatusOr<std::shared_ptr<Version>> Model::Pick(int64_t number) const {
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state != ModelState::kServing) return ForModel(now->WhyNotServing());
  if (number == 0) return now->resident[0];
  if (std::shared_ptr<Version> version = now->Resident(number)) return version;
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, number)));
  return ForModel(absl::FailedPreconditionError(
      absl::StrCat("version ", number,
                   " is stored but not in memory; activate it, or raise keep_warm in the config")));
}

absl::StatusOr<VersionRecord> Model::Record(int64_t number) const {
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state == ModelState::kLoading) return ForModel(now->WhyNotServing());
  if (number == 0) number = now->manifest.current();
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, number)));
  return loader_.store().ReadVersion(name(), number);
}

absl::StatusOr<VersionFile> Model::OpenStateDict(int64_t number) const {
  VersionFile file{.name = "model.safetensors"};
  ABSL_ASSIGN_OR_RETURN(file.record, Record(number));
  if (file.record.checkpoint.empty()) {
    const absl::StatusOr<LoadedModule> loaded = loader_.Reload(name(), file.record);
    ABSL_RETURN_IF_ERROR(ForModel(loaded.status()));
    if (const std::string& reason = loaded->module->state_spec().fixed_reason; !reason.empty()) {
      return ForModel(absl::FailedPreconditionError(
          absl::StrCat("the module has no state dict to download: ", reason)));
    }
    ABSL_ASSIGN_OR_RETURN(file.bytes, AsSafetensors({loaded->own_weights, {{"format", "pt"}}}));
  } else {
    const StoredFile& stored = file.record.checkpoint[0];
    file.name = stored.name;
    file.sha256 = stored.sha256;
    ABSL_ASSIGN_OR_RETURN(file.bytes, loader_.store().OpenBlob(name(), stored));
  }
  return file;
}

absl::StatusOr<VersionFile> Model::ExportModule(int64_t number) const {
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, Record(number));
  absl::StatusOr<std::string> bytes = loader_.Export(name(), record);
  ABSL_RETURN_IF_ERROR(ForModel(bytes.status()));
  return VersionFile{
      .record = std::move(record), .name = "model.pt", .bytes = StringSource(*std::move(bytes))};
}

absl::StatusOr<ModuleReport> Model::InspectModule(int64_t number) const {
  ModuleReport report;
  ABSL_ASSIGN_OR_RETURN(report.record, Record(number));
  std::shared_ptr<const Module> module;
  if (const std::shared_ptr<Version> resident = status()->Resident(report.record.number)) {
    module = resident->module;
  } else {
    const absl::StatusOr<LoadedModule> loaded = loader_.Reload(name(), report.record);
    ABSL_RETURN_IF_ERROR(ForModel(loaded.status()));
    module = loaded->module;
  }
  ABSL_ASSIGN_OR_RETURN(report.inspection, module->Inspect());
  report.tensors = module->state_spec().tensors;
  ABSL_ASSIGN_OR_RETURN(Annotations annotations, ReadAnnotations(report.record.metadata));
  for (const auto& [tensor, source] : report.record.fit.sources)
    report.kinds[tensor] = annotations.kinds[source];
  return report;
}

absl::Status Model::ForModel(const absl::Status& status) const {
  return Annotate(status, absl::StrCat("model ", Quote(name())));
}

}  // namespace torchd
