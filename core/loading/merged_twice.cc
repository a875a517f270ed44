#include "core/loading/merged_twice.h"

#include <ranges>
#include <set>
#include <vector>

#include "core/adapter/merge.h"
#include "core/base/text.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr size_t kMaxEarlierWeights = 4;
constexpr size_t kMaxVersionsLookedAt = 32;

// One draft for each earlier set of weights, all with the module of `draft`.
std::vector<Draft> EarlierWeights(const VersionFiles& files, const Draft& draft,
                                  const Module& module) {
  const Manifest manifest = files.ReadManifest().value_or(Manifest());
  std::vector<int64_t> numbers = {manifest.current()};
  for (const int64_t number :
       manifest.versions | std::views::reverse | std::views::take(kMaxVersionsLookedAt))
    numbers.push_back(number);

  std::vector<Draft> earlier;
  const Draft own{.record = {.module_kind = draft.record.module_kind,
                             .module = draft.record.module,
                             .config = draft.record.config},
                  .blobs = draft.blobs};
  if (!module.state_spec().needs_checkpoint) earlier.push_back(own);
  std::set<std::string> seen = {DigestOf(draft.record.checkpoint)};
  for (const int64_t number : numbers) {
    const VersionRecord record = files.ReadRecord(number).value_or(VersionRecord());
    if (earlier.size() == kMaxEarlierWeights || record.checkpoint.empty() ||
        !seen.insert(DigestOf(record.checkpoint)).second)
      continue;
    VersionRecord& next = earlier.emplace_back(own).record;
    next.checkpoint = record.checkpoint;
    next.fit = record.fit;
  }
  return earlier;
}

}  // namespace

absl::Status CheckNotMergedIn(const VersionFiles& files, const Draft& draft, const Module& module,
                              std::span<const LowRankUpdate> updates, const Contents& fitted) {
  for (const Draft& earlier : EarlierWeights(files, draft, module)) {
    const absl::StatusOr<bool> is_merged = CatchErrors([&]() -> absl::StatusOr<bool> {
      ABSL_ASSIGN_OR_RETURN(const StoredWeights old, files.OpenWeights(earlier, &module));
      ABSL_ASSIGN_OR_RETURN(const Contents base, Fitted(old.spec, old.fit, old.dict));
      return AreMergedIn(updates, base, fitted);
    });
    // Earlier weights may be damaged, or may not fit a new module. Then they show nothing.
    if (!is_merged.value_or(false)) continue;
    return InvalidArgument(
        Quote(draft.record.checkpoint[0].name),
        " has the adapter beside it merged in, so the adapter would apply twice; "
        "remove either of them. If you intend that, push the checkpoint first and then the "
        "adapter");
  }
  return absl::OkStatus();
}

}  // namespace torchd
