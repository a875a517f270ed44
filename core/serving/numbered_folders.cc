// The changes that follow a folder of numbered versions. swap.cc carries them out.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"
#include "core/serving/activation.h"
#include "core/serving/model.h"

namespace torchd {
namespace {

constexpr size_t kMaxGaps = 256;

bool WasTaken(const Manifest& manifest, const NumberedModule& folder) {
  const auto taken = manifest.folders.taken.find(folder.number);
  return folder.module.ok() && taken != manifest.folders.taken.end() &&
         taken->second == folder.module->sha256;
}

bool IsStored(const Manifest& manifest, const NumberedModule& folder) {
  return WasTaken(manifest, folder) && std::ranges::binary_search(manifest.versions, folder.number);
}

// Keeps a push from taking the number of a folder that is not served yet.
void ReserveNumbers(const ModelSource& source, Manifest& manifest) {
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
  numbers.insert(std::ranges::upper_bound(numbers, number), number);
}

}  // namespace

Model::Taken Model::TakeFolders(const ModelSource& source, std::string_view action,
                                const ChangeOptions& options) {
  Taken taken;
  ChangeOptions step{
      .if_current = options.if_current, .message = options.message, .abandoned = options.abandoned};
  for (const NumberedModule& folder : source.numbered) {
    if (IsStored(status()->manifest, folder)) continue;
    const absl::Status result = Change({action}, step, [&](Plan& plan) {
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

absl::Status Model::PlanFolder(const ModelSource& source, const NumberedModule& folder,
                               Plan& plan) const {
  Manifest& manifest = plan.manifest;
  if (!manifest.loaded || IsStored(manifest, folder)) return absl::OkStatus();
  plan.reads_folder = true;
  const int64_t number = folder.number;
  ABSL_RETURN_IF_ERROR(folder.module.status());
  ReserveNumbers(source, manifest);
  if (!WasTaken(manifest, folder) && !ClaimNumber(number, manifest.folders)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the folder '", number, "' cannot become version ", number, ", as ",
        manifest.folders.taken.contains(number) ? "that was made from another module"
                                                : "another version has had that number",
        "; a version never changes, so rename the folder to the next free number, ",
        manifest.next_version));
  }
  Draft& draft = plan.draft.emplace();
  ABSL_RETURN_IF_ERROR(ApplyModule(folder.module_kind, *folder.module, loader_.store(), draft));
  ABSL_RETURN_IF_ERROR(ApplyConfig(source.config, loader_.store(), draft));
  draft.record.origin = "folder";
  draft.record.number = number;
  manifest.deleted = false;
  manifest.folders.taken[number] = folder.module->sha256;
  InsertInOrder(number, manifest.versions);
  InsertInOrder(number, manifest.folders.offered);
  if (manifest.current() == 0) PushActivation(manifest, number);
  return absl::OkStatus();
}

void Model::FollowFolders(const ModelSource& source, Manifest& manifest) {
  NumberedFolders& folders = manifest.folders;
  folders.offered.clear();
  if (source.numbered.empty()) {
    folders.newest = 0;
    return;
  }
  ReserveNumbers(source, manifest);
  for (const NumberedModule& folder : source.numbered) {
    if (IsStored(manifest, folder)) InsertInOrder(folder.number, folders.offered);
  }
  std::erase_if(folders.taken, [&](const auto& taken) {
    return !source.folder_numbers.contains(taken.first) &&
           !std::ranges::binary_search(manifest.versions, taken.first);
  });
  manifest.seen.module = source.module.sha256;
  if (folders.offered.empty() || folders.offered.back() == folders.newest) return;
  folders.newest = folders.offered.back();
  Arrive(manifest, folders.newest, Arrival::kAutomatic);
  // That version may have been stored with an earlier config.
  manifest.seen.config = "unapplied";
}

}  // namespace torchd
