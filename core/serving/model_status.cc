#include "core/serving/model_status.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {

std::string ModelStatus::Trouble() const {
  if (state != ModelState::kServing) return problem;
  if (lag) return absl::StrCat("this member is behind: ", lag->why);
  const bool follows_bucket = manifest.policy.source.is_in_bucket();
  return problem.empty() && follows_bucket ? manifest.followed.refusal : problem;
}

std::shared_ptr<LiveVersion> ModelStatus::Resident(int64_t number) const {
  if (resident.empty()) return nullptr;
  if (resident[0]->number() == number) return resident[0];
  const auto found = std::ranges::lower_bound(resident.begin() + 1, resident.end(), number, {},
                                              &LiveVersion::number);
  return found != resident.end() && (*found)->number() == number ? *found : nullptr;
}

const Module* ModelStatus::ModuleOf(const VersionRecord& record) const {
  for (const std::shared_ptr<LiveVersion>& live : resident) {
    if (live->version.record.module.sha256 == record.module.sha256)
      return live->version.module.get();
  }
  return nullptr;
}

VersionRole ModelStatus::RoleOf(int64_t number) const {
  if (number == manifest.current()) return VersionRole::kCurrent;
  if (number == manifest.canary.version) return VersionRole::kCanary;
  if (number == manifest.shadow.version) return VersionRole::kShadow;
  if (number == manifest.pending || std::ranges::count(manifest.staged, number) > 0)
    return VersionRole::kStaged;
  return Resident(number) != nullptr ? VersionRole::kWarm : VersionRole::kStored;
}

absl::Status ModelStatus::WhyNotServing() const {
  if (state == ModelState::kLoading) return Unavailable("it is still loading");
  if (state == ModelState::kAbsent) return NotFound("it does not exist");
  if (state == ModelState::kUnloaded)
    return FailedPrecondition("it is unloaded; `torchctl load` brings it back");
  return FailedPrecondition("it failed to load: ", problem);
}

absl::StatusOr<int64_t> ModelStatus::Resolve(int64_t number, const std::string& label) const {
  if (label.empty()) return number != 0 ? number : manifest.current();
  if (const auto found = manifest.labels.find(label); found != manifest.labels.end())
    return found->second;
  const std::vector<std::string> labels = NamesOf(std::views::keys(manifest.labels));
  return NotFound("no version has the label ", Quote(label), DidYouMean(label, labels),
                  "; the labels are: ", QuoteList(labels));
}

absl::Status ForModel(std::string_view model, const absl::Status& status) {
  return status.ok() ? status : Annotate(status, absl::StrCat("model ", Quote(model)));
}

}  // namespace torchd
