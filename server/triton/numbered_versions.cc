#include "server/triton/numbered_versions.h"

#include <algorithm>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

#include "core/rollout/routing.h"

namespace torchd {
namespace {

constexpr size_t kMaxGaps = 256;

// Whether this very module once became the folder's version.
bool WasTaken(const Manifest& manifest, const NumberedModule& folder) {
  const auto taken = manifest.folders.taken.find(folder.number);
  return folder.module.ok() && taken != manifest.folders.taken.end() &&
         taken->second == folder.module->sha256;
}

bool IsStored(const Manifest& manifest, const NumberedModule& folder) {
  return WasTaken(manifest, folder) && std::ranges::binary_search(manifest.versions, folder.number);
}

bool HasConfigOf(const FolderContents& contents, const Manifest& manifest, int64_t number) {
  const auto applied = manifest.folders.configs.find(number);
  return applied != manifest.folders.configs.end() &&
         applied->second.source == contents.config_digest;
}

// Keeps a push from taking the number of a folder that is not served yet.
void ReserveNumbers(const FolderContents& contents, Manifest& manifest) {
  const int64_t highest = *contents.folder_numbers.rbegin();
  if (highest < manifest.next_version) return;
  manifest.folders.gaps.emplace_back(std::exchange(manifest.next_version, highest + 1), highest);
  KeepLast(kMaxGaps, manifest.folders.gaps);
}

// Takes the number out of the reserved ones. False if a version has had the number.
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

absl::Status Collision(const FolderContents& contents, const Manifest& manifest, int64_t number) {
  const bool is_newest = number == contents.numbered[0].number;
  return FailedPrecondition("the folder '", number, "' cannot become version ", number, ", as ",
                            manifest.folders.taken.contains(number)
                                ? "that was made from another module"
                                : "another version has had that number",
                            "; a version's weights never change, so ",
                            is_newest ? "" : "restore or remove the folder, or to make it current ",
                            "rename the folder to the next free number, ", manifest.next_version);
}

// Makes the highest folder current when it is new. When the highest folder is removed, the version
// that served before it serves again, even if that was pushed or chosen by a person.
void PromoteHighest(const FolderContents& contents, Manifest& manifest) {
  std::vector<int64_t>& promoted = manifest.folders.promoted;
  const int64_t highest = manifest.folders.offered.back();
  if (!promoted.empty() && promoted.back() == highest) return;
  const auto has_folder = [&](int64_t number) { return contents.folder_numbers.contains(number); };
  const auto above = std::ranges::upper_bound(promoted, highest);
  const std::set<int64_t> withdrawn(above, promoted.end());
  promoted.erase(above, promoted.end());
  const bool were_removed = std::ranges::none_of(withdrawn, has_folder);
  if (were_removed) ForgetActivations(manifest, withdrawn, highest);
  if (!were_removed || promoted.empty() || promoted.back() != highest)
    Arrive(manifest, highest, Arrival::kAutomatic);
  InsertInOrder(highest, promoted);
  std::erase_if(promoted, std::not_fn(has_folder));
  manifest.seen.config = kUnappliedConfig;
}

// A config edit makes no new version here, because that would take the next folder's number.
absl::Status PlanReconfiguration(int64_t number, const FolderContents& contents, Plan& plan) {
  if (HasConfigOf(contents, plan.manifest, number)) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(Draft draft, plan.files.DraftFrom(number));
  ABSL_ASSIGN_OR_RETURN(const ModelConfig before, plan.files.OpenConfig(draft));
  // Editors and deployments remove a file, or empty it, before they write the new one.
  if (!before.declared.inputs.empty() && contents.config.declared.inputs.empty()) {
    return FailedPrecondition("config.pbtxt is gone, or lists no inputs; version ", number,
                              " keeps the config that it has");
  }
  const std::string old_digest = draft.record.config.sha256;
  ABSL_RETURN_IF_ERROR(Drafter(plan.files, plan.manifest, draft).ApplyConfig(contents.config));
  plan.manifest.folders.configs[number] = {contents.config_digest, draft.record.config,
                                           draft.record.precision};
  if (draft.record.config.sha256 == old_digest) {
    AdoptRules(contents.config, draft.stated, draft.record.config, plan.manifest.policy);
    return absl::OkStatus();
  }
  plan.draft = std::move(draft);
  plan.reconfigures = true;
  plan.reason = absl::StrCat("version ", number, " took the changed config");
  return absl::OkStatus();
}

}  // namespace

bool IsUpToDate(const FolderContents& contents, const NumberedModule& folder,
                const Manifest& manifest) {
  return IsStored(manifest, folder) && HasConfigOf(contents, manifest, folder.number);
}

// Only the last change sets `seen`. That change may never come, so a push ends the seeding too, and
// a folder with a later number is no part of it.
bool IsPartlySeeded(const FolderContents& contents, const Manifest& manifest) {
  const auto was_folder = [&](int64_t number) { return manifest.folders.taken.contains(number); };
  return manifest.seen.module.empty() && !contents.numbered.empty() &&
         contents.numbered[0].number < manifest.next_version &&
         std::ranges::all_of(manifest.versions, was_folder) &&
         std::ranges::any_of(
             contents.numbered, [&](const auto& folder) { return IsStored(manifest, folder); });
}

absl::Status PlanNumberedVersion(const FolderContents& contents, const NumberedModule& folder,
                                 FolderRole role, Plan& plan) {
  Manifest& manifest = plan.manifest;
  if (!manifest.loaded) return absl::OkStatus();
  plan.sets_problem = true;
  const int64_t number = folder.number;
  ABSL_RETURN_IF_ERROR(folder.module.status());
  InsertInOrder(number, manifest.folders.offered);
  if (IsStored(manifest, folder)) return PlanReconfiguration(number, contents, plan);

  ReserveNumbers(contents, manifest);
  if (!WasTaken(manifest, folder) && !ClaimNumber(number, manifest.folders)) {
    if (role != FolderRole::kMirror) return Collision(contents, manifest, number);
    plan.reason = absl::StrCat("version ", number, " took its folder's module");
  }
  Draft& draft = plan.draft.emplace();
  ABSL_RETURN_IF_ERROR(plan.drafter().ApplyAllParts(
      {.module_kind = folder.module_kind, .module = *folder.module, .config = contents.config}));
  draft.record.origin = "folder";
  draft.record.number = number;
  manifest.deleted = false;
  manifest.folders.taken[number] = folder.module->sha256;
  manifest.folders.configs[number] = {contents.config_digest, draft.record.config};
  InsertInOrder(number, manifest.versions);
  if (manifest.current() == 0) PushActivation(manifest, number);
  return absl::OkStatus();
}

absl::Status PlanNumberedRouting(const FolderContents& contents, bool takes_config, Plan& plan) {
  Manifest& manifest = plan.manifest;
  NumberedFolders& folders = manifest.folders;
  ReserveNumbers(contents, manifest);
  // A version goes on answering even if its folder has been overwritten with another module.
  folders.offered.clear();
  for (const NumberedModule& folder : contents.numbered) {
    if (folders.taken.contains(folder.number) &&
        std::ranges::binary_search(manifest.versions, folder.number))
      InsertInOrder(folder.number, folders.offered);
  }
  if (folders.offered.empty()) return Unavailable("it changed while its folders were being read");
  std::erase_if(folders.taken, [&](const auto& taken) {
    return !contents.folder_numbers.contains(taken.first) &&
           !std::ranges::binary_search(manifest.versions, taken.first);
  });
  manifest.seen.module = contents.module.sha256;
  PromoteHighest(contents, manifest);

  // The current version needs the config here if it has no folder, or is not in the version policy.
  if (manifest.held && takes_config) return absl::OkStatus();
  const bool was_edited =
      std::exchange(manifest.seen.config, contents.config_digest) != contents.config_digest;
  return was_edited && takes_config ? PlanReconfiguration(manifest.current(), contents, plan)
                                    : absl::OkStatus();
}

}  // namespace torchd
