// What can be asked of a model without changing it.
#include "core/serving/model.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/models/descriptions.h"
#include "core/rollout/activation.h"

namespace torchd {
namespace {

void LogNew(const std::string& model, std::string_view prefix,
            const std::vector<std::string>& notes, const std::vector<std::string>& known) {
  for (const std::string& note : notes) {
    if (std::ranges::count(known, note) == 0)
      ABSL_LOG(WARNING) << "model " << Quote(model) << ": " << prefix << note;
  }
}

}  // namespace

Model::Model(std::shared_ptr<Traffic> traffic, VersionLoader& loader, EventFeed& events,
             ModelState state)
    : loader_(loader),
      events_(events),
      traffic_(std::move(traffic)),
      status_(std::make_shared<ModelStatus>(ModelStatus{.state = state})) {}

std::shared_ptr<const ModelStatus> Model::status() const {
  const absl::ReaderMutexLock lock(status_mutex_);
  return status_;
}

std::vector<std::string> Model::folder_notes() const {
  const absl::MutexLock lock(notes_mutex_);
  return folder_notes_;
}

void Model::SetFolderNotes(const std::vector<std::string>& notes) {
  absl::ReleasableMutexLock lock(notes_mutex_);
  const std::vector<std::string> known = std::exchange(folder_notes_, notes);
  lock.Release();
  LogNew(name(), "", notes, known);
}

std::vector<std::string> Model::passed_over() const {
  const absl::MutexLock lock(notes_mutex_);
  return passed_over_;
}

void Model::SetPassedOver(const std::vector<std::string>& checkpoints) {
  absl::ReleasableMutexLock lock(notes_mutex_);
  const std::vector<std::string> known = std::exchange(passed_over_, checkpoints);
  lock.Release();
  LogNew(name(), "passed over ", checkpoints, known);
}

absl::StatusOr<Route> Model::RouteFor(const PredictRequest& request) const {
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state != ModelState::kServing) return ForModel(now->WhyNotServing());
  if (request.version == 0 && request.label.empty()) {
    const auto& [number, percent] = now->manifest.canary;
    if (number != 0 &&
        (request.routing_key.empty() ? canary_split_.Takes(percent)
                                     : TakesKey(request.routing_key, number, percent))) {
      if (std::shared_ptr<Version> canary = now->Resident(number)) return Route{std::move(canary)};
    }
    return Route{now->resident[0], request.stream == nullptr ? now->shadow : nullptr};
  }
  const absl::StatusOr<int64_t> number = now->Resolve(request.version, request.label);
  ABSL_RETURN_IF_ERROR(ForModel(number.status()));
  if (std::shared_ptr<Version> version = now->Resident(*number)) return Route{std::move(version)};
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, *number)));
  if (RoutedVersions(now->manifest).contains(*number)) {
    return ForModel(absl::FailedPreconditionError(
        absl::StrCat("version ", *number, " could not be loaded; the daemon's log says why")));
  }
  return ForModel(absl::FailedPreconditionError(absl::StrCat(
      "version ", *number,
      " is stored but not in memory; label or activate it, or raise keep_warm in the config")));
}

absl::StatusOr<VersionRecord> Model::Record(int64_t number, Pins::Pin* pin) const {
  if (number == 0) number = status()->manifest.current();
  if (pin != nullptr) *pin = pins_->Add(number);
  const std::shared_ptr<const ModelStatus> now = status();
  if (now->state == ModelState::kLoading) return ForModel(now->WhyNotServing());
  ABSL_RETURN_IF_ERROR(ForModel(CheckVersionExists(now->manifest, number)));
  if (pin != nullptr && *pin == nullptr)
    return ForModel(absl::NotFoundError(absl::StrCat("version ", number, " is being removed")));
  return loader_.store().ReadVersion(name(), number);
}

absl::Status Model::ForModel(const absl::Status& status) const {
  return status.ok() ? status : Annotate(status, absl::StrCat("model ", Quote(name())));
}

absl::StatusOr<Manifest> Model::ReadManifest() const {
  ABSL_ASSIGN_OR_RETURN(Manifest manifest, loader_.store().ReadManifest(name()));
  if (!std::exchange(manifest.lacks_policy, false)) return manifest;
  for (const int64_t number : std::views::reverse(manifest.activations)) {
    const absl::StatusOr<Draft> stored = DraftFrom(number);
    const absl::StatusOr<ModelConfig> config =
        stored.ok() ? loader_.OpenConfig(name(), *stored) : stored.status();
    if (absl::IsDataLoss(config.status())) continue;
    ABSL_RETURN_IF_ERROR(config.status());
    AdoptRules(*config, {.gates = true, .auto_rollback = true, .source = true},
               stored->record.config, manifest.policy);
    break;
  }
  return manifest;
}

absl::Status Model::RequireVersions(const Manifest& manifest) const {
  return manifest.loaded && manifest.current() != 0 ? absl::OkStatus() : status()->WhyNotServing();
}

absl::StatusOr<Draft> Model::DraftFrom(int64_t base) const {
  if (base == 0) return Draft();
  ABSL_ASSIGN_OR_RETURN(VersionRecord record, loader_.store().ReadVersion(name(), base));
  const absl::MutexLock lock(notes_mutex_);
  if (folder_description_.module == record.module.sha256 &&
      (folder_description_.replaces_record || record.exported_from.empty()))
    record.exported_from = folder_description_.settings;
  return Draft{.record = std::move(record)};
}

// A config.json that changes beside the same module is usually about other weights, which must then
// be refused, so it does not become the module's description.
void Model::NoteFolderDescription(const FolderContents& source) {
  constexpr absl::Duration kConfigDelay = absl::Minutes(1);
  std::map<std::string, std::string> settings = SettingsIn(source.module_description);
  const absl::MutexLock lock(notes_mutex_);
  auto& noted = folder_description_;
  if (noted.module != source.module.sha256) {
    // A module that finds the last one's config.json may be followed by its own.
    const bool is_inherited = !settings.empty() && settings == noted.settings;
    noted = {source.module.sha256, settings,
             is_inherited ? absl::Now() + kConfigDelay : absl::InfinitePast()};
  }
  const bool replaces = (source.is_asked_for && source.module_is_newer) ||
                        (absl::Now() < noted.open_until && settings != noted.settings);
  if (settings.empty() || (!replaces && !noted.settings.empty())) return;
  noted.settings = std::move(settings);
  noted.replaces_record |= replaces;
}

}  // namespace torchd
