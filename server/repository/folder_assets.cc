#include "server/repository/folder_assets.h"

#include <vector>

#include "absl/log/absl_log.h"

#include "core/base/text.h"
#include "core/format/assets.h"

namespace torchd {
namespace {

using GroupDigests = std::map<std::string, std::string>;

constexpr const char* kSourceGroup = "source";

std::string DigestOfGroup(const GroupDigests& digests, const std::string& group) {
  const auto found = digests.find(group);
  return found != digests.end() ? found->second : "";
}

bool HasWeightsOf(const FolderContents& contents, const VersionRecord& record) {
  return record.digest() ==
         (contents.checkpoint.empty() ? contents.module.sha256 : DigestOf(contents.checkpoint));
}

}  // namespace

GroupDigests AssetDigestsOf(const FolderContents& contents) {
  GroupDigests digests = DigestsByGroup(contents.assets);
  if (!contents.source_assets.empty()) digests[kSourceGroup] = DigestOf(contents.source_assets);
  return digests;
}

bool HasLateAssets(const FolderContents& contents, const Manifest& manifest,
                   const VersionRecord& base) {
  return !contents.source_assets.empty() && (manifest.seen.assets || contents.is_asked_for) &&
         HasWeightsOf(contents, base) &&
         DigestOfGroup(manifest.seen.assets.value_or(GroupDigests()), kSourceGroup) !=
             DigestOf(contents.source_assets);
}

absl::Status ApplyChangedAssets(const FolderContents& contents, bool takes_weights, Plan& plan,
                                Draft& draft) {
  std::optional<GroupDigests>& noted = plan.manifest.seen.assets;
  // A store from before there were assets gets them with the next weights, or when a person asks.
  if (!noted && !takes_weights && !contents.is_asked_for) return absl::OkStatus();
  // A folder that has lost its checkpoint is being rewritten.
  if (!takes_weights && contents.follows.path.empty() && contents.checkpoint.empty() &&
      !HasWeightsOf(contents, draft.record) && !plan.manifest.seen.checkpoint.empty())
    return absl::OkStatus();

  GroupDigests& seen = noted ? *noted : noted.emplace();
  const GroupDigests now = DigestsByGroup(contents.assets);
  const GroupDigests held = DigestsByGroup(draft.record.assets);
  const bool has_own_weights =
      contents.followed_path.empty() && (takes_weights || HasWeightsOf(contents, draft.record));
  const GroupDigests from_source = !takes_weights && HasWeightsOf(contents, draft.record)
                                       ? DigestsByGroup(contents.source_assets)
                                       : GroupDigests();
  const bool takes_all = has_own_weights && takes_weights;
  Drafter drafter(plan.files, plan.manifest, draft);

  // A group that is only missing for a while stays.
  std::erase_if(seen, [&](const auto& entry) {
    const bool is_gone = !now.contains(entry.first) && entry.first != kSourceGroup &&
                         has_own_weights && (takes_weights || contents.is_asked_for);
    if (is_gone) drafter.DropAssets(entry.first);
    return is_gone;
  });
  std::vector<ModelFile> taken;
  for (const auto& [group, digest] : now) {
    const std::string last = DigestOfGroup(seen, group);
    if (digest == last && !takes_all && (held.contains(group) || !takes_weights)) continue;
    // Other weights take an edit only if they had the folder's files, or none. An adapter's do not,
    // as the next adapter would lose it.
    const bool is_inherited =
        (!held.contains(group) || held.at(group) == last) && !from_source.contains(group);
    if (has_own_weights || (is_inherited && draft.record.base == 0)) {
      std::ranges::copy_if(contents.assets, std::back_inserter(taken),
                           [&](const ModelFile& file) { return AssetGroupOf(file.name) == group; });
    } else if (DigestOfGroup(held, group) != digest) {
      ABSL_LOG(WARNING) << "folder " << Quote(contents.folder) << ": its changed " << group
                        << " files are not used, as the weights that serve came with their own; "
                           "push a folder that has both";
    }
    seen[group] = digest;
  }
  ABSL_RETURN_IF_ERROR(drafter.ApplyAssets(taken));
  if (contents.source_assets.empty() || !takes_weights) return absl::OkStatus();
  seen[kSourceGroup] = DigestOf(contents.source_assets);
  return drafter.ApplyAssets(contents.source_assets);
}

}  // namespace torchd
