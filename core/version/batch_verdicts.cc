#include "core/version/batch_verdicts.h"

#include <algorithm>
#include <utility>

namespace torchd {
namespace {

constexpr size_t kMaxForms = 64;
constexpr size_t kMaxFormSize = 16384;

}  // namespace

bool BatchVerdicts::Allows(const std::string& form) const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto found = verdicts_.find(form);
  return !stopped_ &&
         (found != verdicts_.end() ? found->second == Verdict::kAllowed : allows_unknown_);
}

bool BatchVerdicts::Claim(const std::string& form) {
  const absl::MutexLock lock(mutex_);
  return !stopped_ && !allows_unknown_ && verdicts_.size() < kMaxForms &&
         form.size() <= kMaxFormSize && verdicts_.try_emplace(form, Verdict::kClaimed).second;
}

void BatchVerdicts::Allow(const std::string& form) {
  const absl::MutexLock lock(mutex_);
  if (Verdict& verdict = verdicts_.at(form); verdict == Verdict::kClaimed)
    verdict = Verdict::kAllowed;
}

void BatchVerdicts::Release(const std::string& form) {
  const absl::MutexLock lock(mutex_);
  if (verdicts_.at(form) == Verdict::kClaimed) verdicts_.erase(form);
}

bool BatchVerdicts::Stop(const std::string& form) {
  const absl::MutexLock lock(mutex_);
  return std::exchange(verdicts_[form], Verdict::kStopped) != Verdict::kStopped;
}

bool BatchVerdicts::AnyPossible() const {
  const absl::ReaderMutexLock lock(mutex_);
  const auto open = [](const auto& item) { return item.second != Verdict::kStopped; };
  return !stopped_ &&
         (verdicts_.empty() || allows_unknown_ || std::ranges::any_of(verdicts_, open));
}

}  // namespace torchd
