#include "core/serving/resident_set.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/loading/gates.h"
#include "core/loading/head_start.h"
#include "core/loading/loader.h"
#include "core/loading/warm_up.h"
#include "core/rollout/routing.h"
#include "core/tensor/errors.h"
#include "core/version/batching.h"

namespace torchd {
namespace {

// The version with which a draft can share the most; null if there is none.
const LiveVersion* SiblingOf(const Draft& draft, const LiveVersions& others) {
  // A new module is judged by the current version.
  if (draft.has_new_module) return others.empty() ? nullptr : others[0].get();
  const LiveVersion* best = nullptr;
  for (const std::shared_ptr<LiveVersion>& other : others) {
    const Version& version = other->version;
    if (version.record.module.sha256 != draft.record.module.sha256) continue;
    if (!version.has_adapter_in_weights && HaveSameBase(version.record, draft.record))
      return other.get();
    if (best == nullptr) best = other.get();
  }
  return best;
}

// The loader finds what was done during the upload for as long as the result is held.
std::shared_ptr<const EarlyWeights> TakeHeadStart(const Draft& draft, SharingGroups& groups) {
  const std::shared_ptr<const EarlyWeights> early =
      draft.head_start != nullptr ? draft.head_start->Stop() : nullptr;
  const auto hand_over = [&]() -> absl::StatusOr<bool> { return early->HandOver(draft, groups); };
  return early != nullptr && CatchErrors(hand_over).value_or(false) ? early : nullptr;
}

// Whether warming up could show or prepare anything that it has not for `sibling`, which has the
// same module. A new version is run anyway, when it is checked.
bool NeedsWarmUp(const Draft& draft, const Version& version, const Version& sibling) {
  if (version.config != sibling.config) return true;
  if (draft.is_stored) return draft.record.adapter.empty();  // so that many adapters load quickly
  const bool knows_batching = version.config->batching.max_size < 2 ||
                              HasIndependentRows(version) || SharesBatches(version, sibling);
  return version.blueprint == nullptr || version.narrow_layers > 0 ||
         version.blueprint != sibling.blueprint || !knows_batching ||
         version.record.allows_non_finite || version.config->checkpoint.allow_non_finite;
}

}  // namespace

absl::StatusOr<Residents> ResidentSet::Gather(const Manifest& manifest, const LiveVersions& at_hand,
                                              Prober& prober) const {
  std::set<int64_t> others = ResidentVersions(manifest);
  others.erase(manifest.current());
  std::vector<int64_t> numbers = {manifest.current()};
  numbers.insert(numbers.end(), others.begin(), others.end());

  Residents residents;
  LiveVersions in_memory = at_hand;
  absl::flat_hash_map<int64_t, std::shared_ptr<LiveVersion>> by_number;
  for (const std::shared_ptr<LiveVersion>& live : at_hand) by_number.emplace(live->number(), live);
  for (const int64_t number : numbers) {
    absl::StatusOr<std::shared_ptr<LiveVersion>> live = by_number[number];
    const Use use = number == manifest.current() ? Use::kCurrent : Use::kOther;
    if (*live == nullptr) live = LoadStored(number, in_memory, use, prober);
    if (live.ok()) {
      in_memory.push_back(*live);
      residents.versions.push_back(*std::move(live));
    } else if (number == manifest.current()) {
      return live.status();
    } else {
      residents.failures[number] = live.status();
    }
  }
  return residents;
}

absl::StatusOr<std::shared_ptr<LiveVersion>> ResidentSet::Load(const Draft& draft,
                                                               const LiveVersions& others, Use use,
                                                               Prober& prober) const {
  const std::string& model = files_.model();
  ABSL_RETURN_IF_ERROR(host_.crashes().CheckNotSetAside(model, draft.record));
  const Activity activity = host_.crashes().Loading(model, draft.record, draft.has_new_module);
  const auto ticket = host_.census().Add(model, draft.record.number);
  absl::Cleanup give_up = [&] { host_.census().Remove(ticket); };

  const LiveVersion* const live_sibling = SiblingOf(draft, others);
  const Version* const sibling = live_sibling != nullptr ? &live_sibling->version : nullptr;

  // Whoever can push a whole file has all of its bytes, so sharing by file gives nothing away.
  SharingGroups groups({files_.sharing_group(), "file " + draft.record.weights_id()});
  std::shared_ptr<const EarlyWeights> early = TakeHeadStart(draft, groups);
  Version version{.budget = &host_.budget(),
                  .escaped = traffic_->escaped,
                  .max_check_time = host_.options().max_check_time};
  ABSL_RETURN_IF_ERROR(LoadVersion(files_, draft, sibling, traffic_->recent, prober, version));
  early = nullptr;
  version.max_run_time = version.config->max_run_time.value_or(host_.options().max_run_time);

  const bool has_known_code = sibling != nullptr && sibling->module == version.module;
  std::vector<Probe> answered;
  if (has_known_code && !NeedsWarmUp(draft, version, *sibling)) {
    LearnFrom(*sibling, version);
  } else {
    answered = WarmUp(version, sibling, traffic_->recent, prober);
  }
  if (!has_known_code || sibling->config->declared != version.config->declared ||
      sibling->interface.processing()->problems != version.interface.processing()->problems) {
    for (const std::string& warning : version.Warnings())
      ABSL_LOG(WARNING) << "model " << Quote(model) << " version " << draft.record.number << ": "
                        << warning;
  }

  std::move(give_up).Cancel();
  std::shared_ptr<LiveVersion> live =
      host_.TakeIn(std::move(version), traffic_, ticket, live_sibling);
  // New code is cloned anyway, to show that it can be.
  if (use == Use::kCurrent || !has_known_code) {
    ABSL_RETURN_IF_ERROR(host_.CloneReplicas(*live));
  }
  DecideBatching(live->version, *live->batching, answered, prober);
  return live;
}

absl::StatusOr<std::shared_ptr<LiveVersion>> ResidentSet::LoadStored(int64_t number,
                                                                     const LiveVersions& others,
                                                                     Use use,
                                                                     Prober& prober) const {
  const auto load = [&]() -> absl::StatusOr<std::shared_ptr<LiveVersion>> {
    ABSL_ASSIGN_OR_RETURN(Draft stored, files_.DraftFrom(number));
    stored.is_stored = true;
    return Load(stored, others, use, prober);
  };
  absl::StatusOr<std::shared_ptr<LiveVersion>> live = load();
  if (!live.ok()) return Annotate(live.status(), absl::StrCat("version ", number));
  return live;
}

absl::Status ResidentSet::Check(const Version& version, const Version* current,
                                const Policy& policy, Prober& prober) const {
  const Activity activity =
      host_.crashes().Loading(files_.model(), version.record, /*blames_module=*/false);
  ABSL_RETURN_IF_ERROR(CheckAnswers(version, current, traffic_->recent, prober));
  if (policy.gates.sha256.empty()) return absl::OkStatus();
  if (policy.gates.sha256 == version.record.config.sha256)
    return CheckGates(version, version.config->gates, prober);
  const absl::StatusOr<ModelConfig> config =
      files_.OpenConfig({.record = {.config = policy.gates}});
  const absl::Status passed =
      config.ok() ? CheckGates(version, config->gates, prober) : config.status();
  return Reword(passed, absl::StrCat(passed.message(),
                                     "; the model's gates stay until a config states others, or "
                                     "`gates: []`"));
}

}  // namespace torchd
