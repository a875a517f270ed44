#include "core/dispatch/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"

namespace torchd {

namespace {

// A job joins a padded batch only if the batch's padding stays within one position for every
// kPositionsPerPadding real ones, plus kFreePadding to allow for the fixed cost of a run.
constexpr int64_t kPositionsPerPadding = 16;
constexpr int64_t kFreePadding = 16;
constexpr size_t kMaxCandidates = 256;
// A smaller batch spends most of its time reading the weights, so sharing it out gains nothing.
constexpr int64_t kFewestTokensToShare = 64;

// A job is refused if its estimated wait exceeds this fraction of the time to its deadline. The
// rest is a margin for error in the estimate.
constexpr double kUsableTime = 0.8;

size_t JobsAhead(const std::deque<Job*>& jobs, const Job& job) {
  if (jobs.empty() || jobs.back()->priority >= job.priority) return jobs.size();
  return std::ranges::upper_bound(jobs, job.priority, std::greater(), &Job::priority) -
         jobs.begin();
}

}  // namespace

absl::Status QueueIsFull(size_t max_queue) {
  return ResourceExhausted("the queue is full (max_queue is ", max_queue, "); try again later");
}

absl::Status TooManyBytesWaiting(size_t max_bytes) {
  return ResourceExhausted(
      "waiting requests would pass the limit of ", HumanBytes(max_bytes),
      ", which --max-queued-size or a shortage of memory sets; try again later");
}

absl::Status GaveWay() {
  return ResourceExhausted(
      "the queue is full, and the request gave way to one of higher priority or for a less busy "
      "model; try again later");
}

absl::Status Scheduler::Add(Job& job, std::vector<Job*>& evicted) {
  Queue& queue = *job.queue;
  if (queue.is_background_) {
    job.bytes = 0;
  } else {
    ABSL_RETURN_IF_ERROR(CheckInTime(job));
    ABSL_RETURN_IF_ERROR(MakeRoom(job, evicted));
  }
  if (queue.jobs_.empty()) {
    queue.used_ = std::max(queue.used_, floors_[queue.is_background_ ? 1 : 0]);
    queue.pace_.NoteFirstJob(job.arrival);
  }
  Insert(job, JobsAhead(queue.jobs_, job));
  return absl::OkStatus();
}

absl::Status Scheduler::MakeRoom(const Job& job, std::vector<Job*>& evicted) {
  std::vector<size_t> positions;  // the evicted jobs' places, to restore them on failure
  while (true) {
    const bool is_full = job.queue->jobs_.size() - job.queue->parts_ >= job.max_queue;
    if (!is_full && (bytes_ == 0 || bytes_ + job.bytes <= max_bytes_)) return absl::OkStatus();
    if (Job* const victim = VictimFor(job, !is_full)) {
      const std::deque<Job*>& jobs = victim->queue->jobs_;
      positions.push_back(std::ranges::find(jobs, victim) - jobs.begin());
      Remove(*evicted.emplace_back(victim));
      continue;
    }
    for (; !positions.empty(); positions.pop_back(), evicted.pop_back())
      Insert(*evicted.back(), positions.back());
    return is_full ? QueueIsFull(job.max_queue) : TooManyBytesWaiting(max_bytes_);
  }
}

void Scheduler::Insert(Job& job, size_t position) {
  Queue& queue = *job.queue;
  if (queue.jobs_.empty()) active_.push_back(&queue);
  queue.jobs_.insert(queue.jobs_.begin() + static_cast<ptrdiff_t>(position), &job);
  queue.bytes_ += job.bytes;
  queue.parts_ += job.is_part ? 1 : 0;
  queue.tokens_ += job.tokens;
  queue.depth_.store(queue.jobs_.size(), std::memory_order_relaxed);
  bytes_ += job.bytes;
  job.waiting = true;
}

bool Scheduler::HasUnserved() const {
  return std::ranges::any_of(
      active_, [](const Queue* queue) { return !queue->is_background_ && queue->running_ == 0; });
}

// Without this check, under sustained overload every job would start just before its deadline and
// finish too late.
absl::Status Scheduler::CheckInTime(const Job& job) {
  const Queue& queue = *job.queue;
  if (job.due == absl::InfiniteFuture() || job.must_run) return absl::OkStatus();
  const size_t ahead = JobsAhead(queue.jobs_, job);
  const absl::Duration wait = queue.pace_.Wait(ahead, queue.running_);
  if (wait <= (job.due - job.arrival) * kUsableTime) return absl::OkStatus();
  return ResourceExhausted("the ", ahead, " requests ahead of it would take about ",
                           absl::ToInt64Milliseconds(wait),
                           " ms, which is too long for its deadline; try again later");
}

Job* Scheduler::VictimFor(const Job& job, bool for_bytes) const {
  const auto last_of = [](const Queue& queue) -> Job* {
    const auto found =
        std::ranges::find(queue.jobs_.rbegin(), queue.jobs_.rend(), false, &Job::must_run);
    return found != queue.jobs_.rend() ? *found : nullptr;
  };
  if (for_bytes) {
    const Queue& largest = **std::ranges::max_element(active_, {}, &Queue::bytes_);
    // Never evict a queue's only job, or small requests would starve a large one.
    if (largest.jobs_.size() > 1 && largest.bytes_ > job.queue->bytes_ + job.bytes)
      return last_of(largest);
  }
  Job* const last = last_of(*job.queue);
  return last != nullptr && last->priority < job.priority ? last : nullptr;
}

bool Scheduler::Remove(Job& job) {
  if (!job.waiting) return false;
  job.queue->jobs_.erase(std::ranges::find(job.queue->jobs_, &job));
  Forget(job);
  return true;
}

absl::Time Scheduler::Take(absl::Time now, std::vector<Job*>& batch, bool allow_background,
                           bool only_unserved, int64_t idle_workers) {
  const auto rank = [](const Queue* queue) {
    return std::pair(queue->is_background_, queue->used_);
  };
  batch.clear();
  absl::Time earliest = absl::InfiniteFuture();
  Job* leader = nullptr;
  for (const Queue* candidate : active_) {
    if (candidate->is_background_ && !allow_background) continue;
    if (only_unserved && candidate->running_ > 0) continue;
    const int64_t max_workers = candidate->jobs_.back()->max_workers;
    if (max_workers > 0 && candidate->running_ >= max_workers) continue;
    if (leader != nullptr && rank(candidate) >= rank(leader->queue)) continue;
    if (Job* due = FirstDue(*candidate, now, earliest)) leader = due;
  }
  if (leader == nullptr) return earliest;
  absl::Duration& floor = floors_[leader->queue->is_background_ ? 1 : 0];
  floor = std::max(floor, leader->queue->used_);

  std::deque<Job*>& jobs = leader->queue->jobs_;
  ++leader->queue->running_;
  batch.push_back(leader);
  jobs.erase(std::ranges::find(jobs, leader));
  const int64_t share = std::max(kFewestTokensToShare, leader->queue->tokens_ / idle_workers);
  const int64_t tokens = std::max<int64_t>(std::min(leader->max_tokens, share) - leader->tokens, 0);
  if (!leader->batch_key.empty())
    leader->length > 0 ? FillPaddedBatch(jobs, tokens, batch) : FillBatch(jobs, tokens, batch);
  leader->queue->pace_.NoteTake(now, batch.size());
  for (Job* job : batch) Forget(*job);
  return now;
}

void Scheduler::FillBatch(std::deque<Job*>& jobs, int64_t tokens, std::vector<Job*>& batch) {
  const Job& first = *batch[0];
  int64_t room = first.max_rows - first.rows;
  for (auto job = jobs.begin(); job != jobs.end() && room > 0;) {
    if ((*job)->tokens <= tokens && (*job)->rows <= room && (*job)->batch_key == first.batch_key) {
      tokens -= (*job)->tokens;
      room -= batch.emplace_back(*job)->rows;
      job = jobs.erase(job);
    } else {
      ++job;
    }
  }
}

void Scheduler::FillPaddedBatch(std::deque<Job*>& jobs, int64_t tokens, std::vector<Job*>& batch) {
  const Job& first = *batch[0];
  std::vector<Job*> nearest;
  for (auto job = jobs.begin(); job != jobs.end() && nearest.size() < kMaxCandidates; ++job) {
    if ((*job)->batch_key == first.batch_key) nearest.push_back(*job);
  }
  std::ranges::stable_sort(nearest, {},
                           [&](const Job* job) { return std::abs(job->length - first.length); });
  int64_t rows = first.rows;
  int64_t longest = first.length;
  int64_t real = first.rows * first.length;
  for (Job* job : nearest) {
    const int64_t with_job = real + (job->rows * job->length);
    const int64_t padding = ((rows + job->rows) * std::max(longest, job->length)) - with_job;
    if (rows + job->rows > first.max_rows || job->tokens > tokens ||
        padding > kFreePadding + (with_job / kPositionsPerPadding))
      continue;
    tokens -= job->tokens;
    rows += job->rows;
    longest = std::max(longest, job->length);
    real = with_job;
    jobs.erase(std::ranges::find(jobs, batch.emplace_back(job)));
  }
}

Job* Scheduler::FirstDue(const Queue& queue, absl::Time now, absl::Time& earliest) {
  struct Group {
    Job* oldest;
    int64_t rows = 0;
    int64_t tokens = 0;
  };
  absl::flat_hash_map<std::string_view, Group> groups;
  for (Job* job : queue.jobs_) {
    const bool may_wait = !job->batch_key.empty() && job->max_wait > absl::ZeroDuration();
    if (!may_wait || job->arrival + job->max_wait <= now) return job;
    earliest = std::min(earliest, job->arrival + job->max_wait);
    Group& group = groups.try_emplace(job->batch_key, Group{job}).first->second;
    group.rows += job->rows;
    group.tokens += job->tokens;
    if (group.rows >= job->max_rows || group.tokens >= job->max_tokens) return group.oldest;
  }
  return nullptr;
}

void Scheduler::Forget(Job& job) {
  Queue& queue = *job.queue;
  job.waiting = false;
  bytes_ -= job.bytes;
  queue.bytes_ -= job.bytes;
  queue.parts_ -= job.is_part ? 1 : 0;
  queue.tokens_ -= job.tokens;
  queue.depth_.store(queue.jobs_.size(), std::memory_order_relaxed);
  if (queue.jobs_.empty()) std::erase(active_, &queue);
}

}  // namespace torchd
