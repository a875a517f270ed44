#include "core/serving/resident_set.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/loading/gates.h"
#include "core/loading/loader.h"
#include "core/loading/optimization.h"
#include "core/loading/warm_up.h"
#include "core/rollout/routing.h"
#include "core/version/batching.h"

namespace torchd {

absl::StatusOr<Residents> ResidentSet::Gather(const Manifest& manifest, const LiveVersions& at_hand,
                                              Prober& prober) const {
  std::set<int64_t> others = ResidentVersions(manifest);
  others.erase(manifest.current());
  std::vector<int64_t> numbers = {manifest.current()};
  numbers.insert(numbers.end(), others.begin(), others.end());

  Residents residents;
  LiveVersions in_memory = at_hand;
  for (const int64_t number : numbers) {
    absl::StatusOr<std::shared_ptr<LiveVersion>> live = FindVersion(at_hand, number);
    if (*live == nullptr) live = LoadStored(number, in_memory, prober);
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
                                                               const Version* sibling,
                                                               Prober& prober) const {
  const std::string& model = files_.model();
  ABSL_RETURN_IF_ERROR(host_.crashes().CheckNotSetAside(model, draft.record));
  const Activity activity = host_.crashes().Loading(model, draft.record, draft.has_new_module);
  const auto ticket = host_.census().Add(model, draft.record.number);
  absl::Cleanup give_up = [&] { host_.census().Remove(ticket); };

  ABSL_ASSIGN_OR_RETURN(Version version, LoadVersion(files_, draft, sibling));
  version.escaped = traffic_->escaped;
  version.max_check_time = host_.options().max_check_time;
  version.max_run_time = version.config.max_run_time.value_or(host_.options().max_run_time);
  if (draft.is_stored) {
    ABSL_RETURN_IF_ERROR(OptimizeAsRecorded(version, traffic_->recent, prober));
  } else {
    OptimizeAndRecord(version, traffic_->recent, prober);
  }
  const std::vector<Probe> answered = WarmUp(version, sibling, traffic_->recent, prober);
  if (sibling == nullptr || sibling->module != version.module ||
      sibling->config.declared != version.config.declared) {
    for (const std::string& warning : version.Warnings())
      ABSL_LOG(WARNING) << "model " << Quote(model) << " version " << draft.record.number << ": "
                        << warning;
  }

  std::move(give_up).Cancel();
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<LiveVersion> live,
                        host_.TakeIn(std::move(version), traffic_, ticket));
  DecideBatching(live->version, live->batching, answered, prober);
  return live;
}

absl::StatusOr<std::shared_ptr<LiveVersion>> ResidentSet::LoadStored(int64_t number,
                                                                     const LiveVersions& others,
                                                                     Prober& prober) const {
  const auto load = [&]() -> absl::StatusOr<std::shared_ptr<LiveVersion>> {
    ABSL_ASSIGN_OR_RETURN(Draft stored, files_.DraftFrom(number));
    stored.is_stored = true;
    const auto sibling = std::ranges::find_if(others, [&](const auto& other) {
      return other->version.record.module.sha256 == stored.record.module.sha256;
    });
    return Load(stored, sibling != others.end() ? &(*sibling)->version : nullptr, prober);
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
    return CheckGates(version, version.config.gates, prober);
  const absl::StatusOr<ModelConfig> config =
      files_.OpenConfig({.record = {.config = policy.gates}});
  const absl::Status passed =
      config.ok() ? CheckGates(version, config->gates, prober) : config.status();
  return Reword(passed, absl::StrCat(passed.message(),
                                     "; the model's gates stay until a config states others, or "
                                     "`gates: []`"));
}

}  // namespace torchd
