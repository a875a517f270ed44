#include "core/serving/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

#include "core/format/text.h"

namespace torchd {

absl::Status Scheduler::Add(Job& job) {
  Queue& queue = *job.queue;
  if (queue.is_background_) job.bytes = 0;
  if (!queue.is_background_ && queue.jobs_.size() >= job.max_queue) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is full (max_queue is ", job.max_queue, "); try again later"));
  }
  if (!queue.is_background_ && bytes_ > 0 && bytes_ + job.bytes > max_bytes_) {
    return absl::ResourceExhaustedError(absl::StrCat("waiting requests would pass the limit of ",
                                                     HumanBytes(max_bytes_), "; try again later"));
  }
  if (queue.jobs_.empty()) {
    queue.used_ = std::max(queue.used_, floors_[queue.is_background_ ? 1 : 0]);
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

absl::Time Scheduler::Take(absl::Time now, std::vector<Job*>& batch, bool allow_background) {
  const auto rank = [](const Queue* queue) {
    return std::pair(queue->is_background_, queue->used_);
  };
  batch.clear();
  absl::Time earliest = absl::InfiniteFuture();
  Job* leader = nullptr;
  for (const Queue* candidate : active_) {
    if (candidate->is_background_ && !allow_background) continue;
    if (leader != nullptr && rank(candidate) >= rank(leader->queue)) continue;
    if (Job* due = FirstDue(*candidate, now, earliest)) leader = due;
  }
  if (leader == nullptr) return earliest;
  absl::Duration& floor = floors_[leader->queue->is_background_ ? 1 : 0];
  floor = std::max(floor, leader->queue->used_);

  std::deque<Job*>& jobs = leader->queue->jobs_;
  const Job& first = *batch.emplace_back(leader);
  jobs.erase(std::ranges::find(jobs, leader));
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

Job* Scheduler::FirstDue(const Queue& queue, absl::Time now, absl::Time& earliest) {
  struct Group {
    Job* oldest;
    int64_t rows = 0;
  };
  absl::flat_hash_map<std::string_view, Group> groups;
  for (Job* job : queue.jobs_) {
    const bool may_wait = !job->batch_key.empty() && job->max_wait > absl::ZeroDuration();
    if (!may_wait || job->arrival + job->max_wait <= now) return job;
    earliest = std::min(earliest, job->arrival + job->max_wait);
    Group& group = groups.try_emplace(job->batch_key, Group{job}).first->second;
    group.rows += job->rows;
    if (group.rows >= job->max_rows) return group.oldest;
  }
  return nullptr;
}

void Scheduler::Forget(Job& job) {
  Queue& queue = *job.queue;
  job.waiting = false;
  bytes_ -= job.bytes;
  queue.depth_.store(queue.jobs_.size(), std::memory_order_relaxed);
  if (queue.jobs_.empty()) std::erase(active_, &queue);
}

}  // namespace torchd
