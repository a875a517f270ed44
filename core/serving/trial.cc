#include "core/serving/trial.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace torchd {
namespace {

constexpr size_t kMaxSample = 32;
constexpr size_t kMaxSampleBytes = size_t{64} << 20U;
// Counts are halved here, so that a good start does not hide a bad turn.
constexpr double kWindow = 1000;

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
  const auto enough = static_cast<double>(config_.min_requests);
  const double known = counts_.answered + counts_.failed;
  if (now > end_ && known >= enough && !judging_) {
    counts_ = {};
    active_ = false;
    return false;
  }
  if (known >= std::max(kWindow, 2 * enough)) {
    for (double* count : {&counts_.answered, &counts_.failed, &counts_.suspected}) *count /= 2;
  }
  (fault == Fault::kNone ? counts_.answered : counts_.suspected) += 1;
  if (fault != Fault::kNone) {
    // The newest suspects stay.
    std::vector<Suspect>& sample = counts_.sample;
    while (sample.size() >= kMaxSample || counts_.sample_bytes > kMaxSampleBytes) {
      counts_.sample_bytes -= BytesIn(*sample.front().probe);
      sample.erase(sample.begin());
    }
    if (std::shared_ptr<const Probe> probe = copy()) {
      counts_.sample_bytes += BytesIn(*probe);
      sample.push_back({std::move(probe), fault});
    }
  }
  return Passes(counts_.failed + counts_.suspected) && !std::exchange(judging_, true);
}

std::optional<std::vector<Trial::Suspect>> Trial::TakeSuspects() {
  const absl::MutexLock lock(mutex_);
  if (!Passes(counts_.failed + counts_.suspected)) return std::nullopt;
  counts_.in_sample_taken = std::exchange(counts_.suspected, 0);
  counts_.sample_taken = counts_.sample.size();
  counts_.sample_bytes = 0;
  return std::exchange(counts_.sample, {});
}

std::optional<std::string> Trial::Conclude(const Findings& findings) {
  const absl::MutexLock lock(mutex_);
  if (counts_.sample_taken > 0) {
    const double weight = counts_.in_sample_taken / static_cast<double>(counts_.sample_taken);
    counts_.failed += weight * static_cast<double>(findings.guilty);
    counts_.answered += weight * static_cast<double>(findings.innocent);
  }
  if (!Passes(counts_.failed)) return std::nullopt;
  const Counts counts = std::exchange(counts_, {});
  return absl::StrFormat(
      "%.0f of %.0f requests failed or had non-finite outputs, and the bound is %g%%",
      counts.failed, counts.failed + counts.answered, 100 * config_.max_failure_rate);
}

void Trial::EndJudging() {
  const absl::MutexLock lock(mutex_);
  judging_ = false;
}

bool Trial::Passes(double failed) const {
  const double total = counts_.answered + failed;
  return total >= static_cast<double>(config_.min_requests) &&
         failed > config_.max_failure_rate * total;
}

}  // namespace torchd
