#include "core/serving/prepare.h"

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/checkpoint/diff.h"
#include "core/config/config_json.h"
#include "core/rollout/routing.h"

namespace torchd {
namespace {

absl::StatusOr<std::shared_ptr<LiveVersion>> PrepareDraft(const ResidentSet& resident_set,
                                                          Plan& plan, Prober& prober) {
  Draft& draft = *plan.draft;

  const Version* const current = plan.serving->current();
  const auto use = plan.manifest.current() == draft.record.number ? ResidentSet::Use::kCurrent
                                                                  : ResidentSet::Use::kOther;
  absl::StatusOr<std::shared_ptr<LiveVersion>> live =
      resident_set.Load(draft, plan.serving->resident, use, prober);
  if (!draft.advice.empty() && IsRefusal(live.status()))
    return FailedPrecondition(live.status().message(), "; ", draft.advice);
  ABSL_RETURN_IF_ERROR(live.status());

  const Version& version = (*live)->version;
  Manifest& manifest = plan.manifest;
  AdoptRules(*version.config, draft.stated, draft.record.config, manifest.policy);
  ABSL_RETURN_IF_ERROR(resident_set.Check(version, current, manifest.policy, prober));

  const VersionRecord& record = draft.record = version.record;
  if (manifest.folders.configs.contains(record.number))
    manifest.folders.configs[record.number].precision = record.precision;
  plan.notes.insert(plan.notes.end(), draft.notes.begin(), draft.notes.end());
  plan.notes.insert(plan.notes.end(), record.fit.notes.begin(), record.fit.notes.end());
  return live;
}

// Tells a person who makes another version current that the config changes with it.
void NoteConfigChange(const Version& before, const Version& after, Plan& plan) {
  const bool keeps_config = plan.draft && plan.draft->record.origin != "create";
  if (plan.sets_problem || keeps_config ||
      before.record.config.sha256 == after.record.config.sha256)
    return;
  // These belong to the policy, which does not change with the version.
  const std::vector<std::string> rules = {"gates.*", "auto_rollback.*", "retention.*", "source.*"};
  std::vector<std::string> keys;
  for (const TextChange& change : DiffTexts(Settings(*before.config), Settings(*after.config))) {
    if (!MatchesAny(rules, change.key)) keys.push_back(change.key);
  }
  if (keys.empty()) return;
  plan.notes.push_back(absl::StrCat("its config differs from version ", before.record.number,
                                    "'s in: ", QuoteList(keys)));
}

}  // namespace

absl::StatusOr<Residents> PrepareVersions(const ResidentSet& resident_set, Plan& plan,
                                          Prober& prober) {
  Manifest& manifest = plan.manifest;
  const ModelStatus& before = *plan.serving;
  const Version* const current = before.current();

  std::shared_ptr<LiveVersion> created;
  LiveVersions at_hand = before.resident;
  if (plan.draft) {
    ABSL_ASSIGN_OR_RETURN(created, PrepareDraft(resident_set, plan, prober));
    at_hand.insert(at_hand.begin(), created);
  }
  if (manifest.deleted || !manifest.loaded) return Residents();

  // Versions stay warm, but a swap loads none just to make it warm.
  if (current != nullptr) manifest.warm.insert(manifest.warm.begin(), current->record.number);
  std::erase_if(manifest.warm, [&](int64_t number) {
    return number == manifest.current() || before.Resident(number) == nullptr;
  });
  ABSL_ASSIGN_OR_RETURN(Residents residents, resident_set.Gather(manifest, at_hand, prober));
  const Version& next = residents.versions[0]->version;
  if (std::ssize(manifest.warm) > next.config->keep_warm)
    manifest.warm.resize(next.config->keep_warm);
  const std::set<int64_t> wanted = ResidentVersions(manifest);
  std::erase_if(residents.versions,
                [&](const auto& live) { return !wanted.contains(live->number()); });

  // A damaged version that was routed already must not block every other change.
  for (const auto& [number, failure] : residents.failures) {
    if (!RoutedVersions(plan.base).contains(number) || number == plan.subject) return failure;
  }
  if (current == nullptr) return residents;
  const std::set<int64_t> gaining = GainingTraffic(plan.base, manifest);
  for (const std::shared_ptr<LiveVersion>& live : residents.versions) {
    if (!plan.is_rollback && live != created && &live->version != current &&
        gaining.contains(live->number())) {
      ABSL_RETURN_IF_ERROR(resident_set.Check(live->version, current, manifest.policy, prober));
    }
  }
  NoteConfigChange(*current, next, plan);
  return residents;
}

}  // namespace torchd
