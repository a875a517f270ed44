#include "core/serving/scheduler.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "core/format/text.h"

namespace torchd {

absl::Status Scheduler::Add(Job& job) {
  Queue& queue = *job.queue;
  if (queue.jobs_.size() >= job.max_queue) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is full (max_queue is ", job.max_queue, "); try again later"));
  }
  if (!empty() && bytes_ + job.bytes > max_bytes_) {
    return absl::ResourceExhaustedError(absl::StrCat("waiting requests would pass the limit of ",
                                                     HumanBytes(max_bytes_), "; try again later"));
  }
  if (queue.jobs_.empty()) {
    queue.used_ = std::max(queue.used_, floor_);
    active_.push_back(&queue);
  }
  queue.jobs_.push_back(&job);
  queue.depth_.store(queue.jobs_.size(), std::memory_order_relaxed);
  bytes_ += job.bytes;
  job.waiting = true;
  return absl::OkStatus();
}

bool Scheduler::Remove(Job& job) {
  if (!job.waiting) return false;
  job.queue->jobs_.erase(std::ranges::find(job.queue->jobs_, &job));
  Forget(job);
  return true;
}

absl::Time Scheduler::Take(absl::Time now, std::vector<Job*>& batch) {
  batch.clear();
  absl::Time earliest = absl::InfiniteFuture();
  Queue* queue = nullptr;
  for (Queue* candidate : active_) {
    const absl::Time due = DueTime(*candidate);
    earliest = std::min(earliest, due);
    if (due <= now && (queue == nullptr || candidate->used_ < queue->used_)) queue = candidate;
  }
  if (queue == nullptr) return earliest;
  floor_ = std::max(floor_, queue->used_);

  std::deque<Job*>& jobs = queue->jobs_;
  const Job& first = *batch.emplace_back(jobs.front());
  jobs.pop_front();
  int64_t room = first.batch_key.empty() ? 0 : first.max_rows - first.rows;
  for (auto job = jobs.begin(); job != jobs.end() && room > 0;) {
    if ((*job)->batch_key == first.batch_key && (*job)->rows <= room) {
      room -= batch.emplace_back(*job)->rows;
      job = jobs.erase(job);
    } else {
      ++job;
    }
  }
  for (Job* job : batch) Forget(*job);
  return now;
}

absl::Time Scheduler::DueTime(const Queue& queue) {
  const Job& first = *queue.jobs_.front();
  if (first.batch_key.empty() || first.max_wait == absl::ZeroDuration())
    return absl::InfinitePast();
  int64_t rows = 0;
  for (const Job* job : queue.jobs_) {
    if (job->batch_key == first.batch_key) rows += job->rows;
    if (rows >= first.max_rows) return absl::InfinitePast();
  }
  return first.arrival + first.max_wait;
}

void Scheduler::Forget(Job& job) {
  Queue& queue = *job.queue;
  job.waiting = false;
  bytes_ -= job.bytes;
  queue.depth_.store(queue.jobs_.size(), std::memory_order_relaxed);
  if (queue.jobs_.empty()) std::erase(active_, &queue);
}

}  // namespace torchd
