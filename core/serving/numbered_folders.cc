// The changes that follow a folder of numbered versions. swap.cc carries them out.
#include <algorithm>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/rollout/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

constexpr size_t kMaxGaps = 256;

bool HasConfigOf(const FolderContents& source, const Manifest& manifest, int64_t number) {
  const auto applied = manifest.folders.configs.find(number);
  return applied != manifest.folders.configs.end() &&
         applied->second.source == source.config_digest;
}

// Keeps a push from taking the number of a folder that is not served yet.
void ReserveNumbers(const FolderContents& source, Manifest& manifest) {
  const int64_t highest = *source.folder_numbers.rbegin();
  if (highest < manifest.next_version) return;
  auto& gaps = manifest.folders.gaps;
  gaps.emplace_back(std::exchange(manifest.next_version, highest + 1), highest);
  while (gaps.size() > kMaxGaps) gaps.erase(gaps.begin());
}

// False if a version has had the number.
bool ClaimNumber(int64_t number, NumberedFolders& folders) {
  auto gap = std::ranges::find_if(folders.gaps, [&](const auto& range) {
    return range.first <= number && number <= range.second;
  });
  if (gap == folders.gaps.end()) return false;
  const auto [first, last] = *gap;
  gap = folders.gaps.erase(gap);
  if (number < last) gap = folders.gaps.emplace(gap, number + 1, last);
  if (first < number) folders.gaps.emplace(gap, first, number - 1);
  return true;
}

void InsertInOrder(int64_t number, std::vector<int64_t>& numbers) {
  const auto place = std::ranges::lower_bound(numbers, number);
  if (place == numbers.end() || *place != number) numbers.insert(place, number);
}

absl::Status Collision(const FolderContents& source, const Manifest& manifest, int64_t number) {
  const bool is_newest = number == source.numbered[0].number;
  return absl::FailedPreconditionError(
      absl::StrCat("the folder '", number, "' cannot become version ", number, ", as ",
                   manifest.folders.taken.contains(number) ? "that was made from another module"
                                                           : "another version has had that number",
                   "; a version's weights never change, so ",
                   is_newest ? "" : "restore or remove the folder, or to make it current ",
                   "rename the folder to the next free number, ", manifest.next_version));
}

// Makes the highest folder current when it is new. When the highest is removed, what served before
// it does again: that may be a pushed version, or one that a person chose.
void FollowHighest(const FolderContents& source, Manifest& manifest) {
  std::vector<int64_t>& followed = manifest.folders.followed;
  const int64_t highest = manifest.folders.offered.back();
  if (!followed.empty() && followed.back() == highest) return;
  const auto above = std::ranges::upper_bound(followed, highest);
  const std::set<int64_t> withdrawn(above, followed.end());
  followed.erase(above, followed.end());
  const bool were_removed = std::ranges::none_of(
      withdrawn, [&](int64_t number) { return source.folder_numbers.contains(number); });
  if (were_removed) ForgetActivations(manifest, withdrawn, highest);
  if (!were_removed || followed.empty() || followed.back() != highest)
    Arrive(manifest, highest, Arrival::kAutomatic);
  InsertInOrder(highest, followed);
  std::erase_if(followed, [&](int64_t number) { return !source.folder_numbers.contains(number); });
  manifest.seen.config = "unapplied";
}

}  // namespace

Model::Taken Model::TakeFolders(const FolderContents& source, std::string_view action,
                                const ChangeOptions& options) {
  Taken taken;
  ChangeOptions step{.if_current = options.if_current,
                     .message = options.message,
                     .author = options.author,
                     .abandoned = options.abandoned};
  for (const NumberedModule& folder : source.numbered) {
    if (const auto now = status();
        IsStored(now->manifest, folder) && HasConfigOf(source, now->manifest, folder.number))
      continue;
    const absl::Status result =
        Change({action}, step, [&](Plan& plan) {
          if (is_shared() && IgnoresFolder(plan.manifest, source, action == "load"))
            return absl::OkStatus();
          plan.manifest.loaded |= action == "load";
          return PlanFolder(source, folder, plan);
        }).status();
    if (result.ok()) continue;
    if (&folder == source.numbered.data()) taken.newest = result;
    if (absl::IsAborted(result) || absl::IsCancelled(result)) return {.newest = result};
    if (taken.problem.empty()) taken.problem = status()->problem;
  }
  return taken;
}

absl::Status Model::PlanFolder(const FolderContents& source, const NumberedModule& folder,
                               Plan& plan) const {
  Manifest& manifest = plan.manifest;
  if (!manifest.loaded) return absl::OkStatus();
  plan.reads_folder = true;
  const int64_t number = folder.number;
  ABSL_RETURN_IF_ERROR(folder.module.status());
  InsertInOrder(number, manifest.folders.offered);
  if (IsStored(manifest, folder)) return PlanReconfiguration(number, source, plan);
  ReserveNumbers(source, manifest);
  if (!WasTaken(manifest, folder) && !ClaimNumber(number, manifest.folders)) {
    if (!is_transient()) return Collision(source, manifest, number);
    plan.reason = absl::StrCat("version ", number, " took its folder's module");
  }
  Draft& draft = plan.draft.emplace();
  ABSL_RETURN_IF_ERROR(ApplyModule(folder.module_kind, *folder.module, loader_.store(), draft));
  ABSL_RETURN_IF_ERROR(ApplyConfig(source.config, loader_.store(), draft));
  draft.record.origin = "folder";
  draft.record.number = number;
  manifest.deleted = false;
  manifest.folders.taken[number] = folder.module->sha256;
  manifest.folders.configs[number] = {source.config_digest, draft.record.config};
  InsertInOrder(number, manifest.versions);
  if (manifest.current() == 0) PushActivation(manifest, number);
  return absl::OkStatus();
}

absl::Status Model::PlanReconfiguration(int64_t number, const FolderContents& source,
                                        Plan& plan) const {
  if (HasConfigOf(source, plan.manifest, number)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Draft draft, DraftFrom(number));
  ABSL_ASSIGN_OR_RETURN(const ModelConfig before, loader_.OpenConfig(name(), draft));
  // Editors and deployments remove a file, or empty it, before they write the new one.
  if (!before.declared.inputs.empty() && source.config.declared.inputs.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("config.pbtxt is gone, or lists no inputs; version ", number,
                     " keeps the config that it has"));
  }
  const std::string old_digest = draft.record.config.sha256;
  ABSL_RETURN_IF_ERROR(ApplyConfig(source.config, loader_.store(), draft));
  plan.manifest.folders.configs[number] = {source.config_digest, draft.record.config,
                                           draft.record.precision};
  if (draft.record.config.sha256 == old_digest) {
    AdoptRules(source.config, draft.stated, draft.record.config, plan.manifest.policy);
    return absl::OkStatus();
  }
  plan.draft = std::move(draft);
  plan.reconfigures = true;
  plan.reason = absl::StrCat("version ", number, " took the changed config");
  return absl::OkStatus();
}

absl::Status Model::FollowFolders(const FolderContents& source, bool takes_config,
                                  Plan& plan) const {
  Manifest& manifest = plan.manifest;
  NumberedFolders& folders = manifest.folders;
  ReserveNumbers(source, manifest);
  // A version goes on answering though its folder has been overwritten.
  folders.offered.clear();
  for (const NumberedModule& folder : source.numbered) {
    if (folders.taken.contains(folder.number) &&
        std::ranges::binary_search(manifest.versions, folder.number))
      InsertInOrder(folder.number, folders.offered);
  }
  if (folders.offered.empty())
    return absl::UnavailableError("it changed while its folders were being read");
  std::erase_if(folders.taken, [&](const auto& taken) {
    return !source.folder_numbers.contains(taken.first) &&
           !std::ranges::binary_search(manifest.versions, taken.first);
  });
  manifest.seen.module = source.module.sha256;
  FollowHighest(source, manifest);

  // The current version may be no folder's, or one that the policy leaves out.
  if (manifest.held && takes_config) return absl::OkStatus();
  const bool was_edited =
      std::exchange(manifest.seen.config, source.config_digest) != source.config_digest;
  return was_edited && takes_config ? PlanReconfiguration(manifest.current(), source, plan)
                                    : absl::OkStatus();
}

}  // namespace torchd
