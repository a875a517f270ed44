#include "core/dispatch/task_calls.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "core/base/text.h"
#include "core/dispatch/live_version.h"
#include "core/dispatch/task_call.h"

namespace torchd {

absl::Status TaskCalls::Start(PredictCall& call, const Task& task) {
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<TaskRun> run, TaskRun::Start(task, call.request.inputs));
  const auto started = std::make_shared<TaskCall>(*this, call, std::move(run));
  // Shadows bound their own copies, and must not take the room of live requests.
  const size_t bytes = call.is_shadow_ ? 0 : call.bytes;
  std::shared_ptr<TaskCall> evicted;
  {
    const absl::MutexLock lock(mutex_);
    if (is_closed_) return absl::CancelledError("torchd is stopping");
    if (bytes_ > 0 && bytes_ + bytes > max_bytes_) return TooManyBytesWaiting(max_bytes_);
    std::list<Open>& open = open_[call.queue];
    // As many as there are workers are running, and not waiting.
    if (!call.is_shadow_ && open.size() >= std::max(call.max_queue, call.max_queue + workers_)) {
      Open& lowest = *std::ranges::min_element(std::views::reverse(open), {}, &Open::priority);
      if (lowest.priority >= call.priority) return QueueIsFull(call.max_queue);
      evicted = lowest.call;
      lowest.priority = INT32_MAX;  // it gives way only once
    }
    open.push_back({started, call.priority, bytes});
    bytes_ += bytes;
    call.task_ = started;
  }
  if (evicted != nullptr) evicted->Stop(GaveWay());
  started->Advance();
  return absl::OkStatus();
}

void TaskCalls::Remove(const Queue* queue, const TaskCall& call) {
  const absl::MutexLock lock(mutex_);
  std::list<Open>& open = open_[queue];
  const auto found =
      std::ranges::find(open, &call, [](const Open& each) { return each.call.get(); });
  bytes_ -= found->bytes;
  open.erase(found);
  if (open.empty()) open_.erase(queue);
}

void TaskCalls::Close() {
  const absl::MutexLock lock(mutex_);
  is_closed_ = true;
  mutex_.Await(absl::Condition(+[](decltype(open_)* open) { return open->empty(); }, &open_));
}

}  // namespace torchd
