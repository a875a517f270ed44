#include "core/rollout/trial.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace torchd {
namespace {

constexpr size_t kMaxSuspects = 32;
constexpr size_t kMaxSuspectBytes = size_t{64} << 20U;
// Counts are halved at this total, so that early successes do not hide later failures.
constexpr int64_t kWindow = 1000;

size_t BytesIn(const Probe& probe) {
  size_t bytes = 0;
  for (const NamedPlainValue& input : probe.inputs) {
    if (const auto* array = std::get_if<Array>(&input.value)) bytes += array->data.size();
  }
  return bytes;
}

}  // namespace

void Trial::Start(const AutoRollbackConfig& config, absl::Time end) {
  const absl::MutexLock lock(mutex_);
  config_ = config;
  end_ = end;
  counts_ = {};
  active_ = true;
}

void Trial::Stop() {
  const absl::MutexLock lock(mutex_);
  counts_ = {};
  active_ = false;
}

bool Trial::Record(Fault fault, absl::FunctionRef<std::shared_ptr<const Probe>()> copy,
                   absl::Time now) {
  const absl::MutexLock lock(mutex_);
  if (!active_) return false;
  if ((counts_.answered + counts_.failed) / 2 >= std::max(kWindow / 2, config_.min_requests)) {
    counts_.answered /= 2;
    counts_.failed /= 2;
    counts_.inherited /= 2;
  }
  // While the suspect list is full, successes are not counted either, to keep the rate unbiased.
  if (!IsFull()) {
    if (fault == Fault::kNone) {
      ++counts_.answered;
    } else if (std::shared_ptr<const Probe> probe = copy()) {
      counts_.suspect_bytes += BytesIn(*probe);
      counts_.suspects.push_back({std::move(probe), fault});
    }
  }
  return (NeedsJudging() || (now > end_ && IsDoingWell())) && !std::exchange(judging_, true);
}

bool Trial::IsConvincing() const {
  const absl::MutexLock lock(mutex_);
  return IsDoingWell();
}

bool Trial::IsOver(absl::Time now) const {
  const absl::MutexLock lock(mutex_);
  return now > end_ && IsDoingWell();
}

bool Trial::HasSuspectsToJudge() const {
  const absl::MutexLock lock(mutex_);
  return NeedsJudging();
}

std::optional<std::vector<Trial::Suspect>> Trial::TakeSuspects() {
  const absl::MutexLock lock(mutex_);
  if (!NeedsJudging()) return std::nullopt;
  counts_.suspect_bytes = 0;
  return std::exchange(counts_.suspects, {});
}

std::optional<Trial::Verdict> Trial::Conclude(const Findings& findings) {
  const absl::MutexLock lock(mutex_);
  counts_.failed += findings.guilty;
  counts_.inherited += findings.inherited;
  counts_.answered += findings.innocent;
  if (!ExceedsFailureRate(counts_.failed)) return std::nullopt;
  const Counts counts = std::exchange(counts_, {});
  return Verdict{
      absl::StrFormat("%d of %d requests failed or had non-finite outputs, and the bound is %g%%",
                      counts.failed, counts.failed + counts.answered,
                      100 * config_.max_failure_rate),
      2 * counts.inherited >= counts.failed};
}

void Trial::EndJudging() {
  const absl::MutexLock lock(mutex_);
  judging_ = false;
}

bool Trial::IsFull() const {
  return counts_.suspects.size() >= kMaxSuspects || counts_.suspect_bytes > kMaxSuspectBytes;
}

bool Trial::ExceedsFailureRate(int64_t failed) const {
  const int64_t total = counts_.answered + failed;
  return total >= config_.min_requests &&
         static_cast<double>(failed) > config_.max_failure_rate * static_cast<double>(total);
}

bool Trial::NeedsJudging() const {
  return IsFull() || ExceedsFailureRate(counts_.failed + std::ssize(counts_.suspects));
}

bool Trial::IsDoingWell() const {
  return counts_.answered + counts_.failed >= config_.min_requests &&
         !ExceedsFailureRate(counts_.failed + std::ssize(counts_.suspects));
}

}  // namespace torchd
