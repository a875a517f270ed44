#include "core/dispatch/dispatcher.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/time/clock.h"

#include "core/base/status.h"
#include "core/dispatch/execution.h"
#include "core/dispatch/task_call.h"
#include "core/tensor/buffer_pool.h"
#include "core/tensor/threads.h"
#include "core/version/batching.h"
#include "core/version/padded.h"

namespace torchd {
namespace {

constexpr absl::Duration kLongRun = absl::Seconds(1);
constexpr absl::Duration kSpareLooksEvery = absl::Milliseconds(250);

}  // namespace

Dispatcher::Dispatcher(const Options& options)
    : options_(options),
      idle_cores_(options.threads_when_alone),
      scheduler_(options.max_queued_bytes),
      busy_since_(options.workers + options.spare_workers, absl::InfinitePast()),
      workers_(options.workers + options.spare_workers),
      tasks_(*this, options.workers, options.workers * options.threads_per_worker,
             options.max_queued_bytes) {
  const absl::MutexLock lock(mutex_);
  for (int worker = 0; worker < options.workers; ++worker) {
    busy_since_[worker] = absl::InfiniteFuture();
    workers_[worker] = std::thread(&Dispatcher::Work, this, worker);
  }
}

Dispatcher::~Dispatcher() {
  tasks_.Close();
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    work_arrived_.SignalAll();
  }
  for (std::thread& worker : workers_) {
    if (worker.joinable()) worker.join();
  }
}

void Dispatcher::Tend(int64_t room_for_requests) {
  absl::ReleasableMutexLock lock(mutex_);
  // A waiting request may be in memory twice, and the runs need room too.
  const size_t max_bytes = std::min<size_t>(options_.max_queued_bytes, room_for_requests / 4);
  scheduler_.set_max_bytes(max_bytes);
  tasks_.set_max_bytes(max_bytes);
  const auto spare = std::ranges::find(busy_since_, absl::InfinitePast());
  if (spare == busy_since_.end() || !scheduler_.HasUnserved() ||
      !AreHeld(busy_since_.size(), absl::Now()))
    return;
  *spare = absl::InfiniteFuture();
  const size_t worker = spare - busy_since_.begin();
  lock.Release();
  if (workers_[worker].joinable()) workers_[worker].join();
  workers_[worker] = std::thread(&Dispatcher::Work, this, worker);
}

bool Dispatcher::AreHeld(size_t count, absl::Time now) const {
  return std::ranges::all_of(std::span(busy_since_).first(count),
                             [&](absl::Time since) { return now - since > kLongRun; });
}

void Dispatcher::Submit(PredictCall& call, std::shared_ptr<LiveVersion> version) {
  call.live_ = std::move(version);
  absl::Status admitted = Check(call);
  if (admitted.ok()) {
    const Task* const task = call.live_->version.interface.TaskOf(call.signature_->method);
    if (task == nullptr) return Enqueue(std::array{&call});
    admitted = tasks_.Start(call, *task);
  }
  if (!admitted.ok()) call.Finish(admitted);
}

void Dispatcher::SubmitParts(std::span<PredictCall* const> parts,
                             const std::shared_ptr<LiveVersion>& version) {
  std::vector<PredictCall*> checked;
  for (PredictCall* part : parts) {
    part->live_ = version;
    const absl::Status admitted = Check(*part);
    admitted.ok() ? checked.push_back(part) : part->Finish(admitted);
  }
  if (!checked.empty()) Enqueue(checked);
}

absl::Status Dispatcher::Check(PredictCall& call) {
  const LiveVersion& live = *call.live_;
  const Version& version = live.version;
  PredictRequest& request = call.request;
  call.arrival = absl::Now();
  ABSL_RETURN_IF_ERROR(call.Abandoned(call.arrival));
  if (request.method.empty()) request.method = version.interface.MethodFor(request.inputs);
  ABSL_ASSIGN_OR_RETURN(call.signature_, version.interface.Find(request.method));
  ABSL_ASSIGN_OR_RETURN(call.wanted_,
                        version.interface.AcceptWanted(*call.signature_, request.outputs));
  // TaskCalls checks a task's inputs.
  if (version.interface.TaskOf(request.method) == nullptr) {
    ABSL_RETURN_IF_ERROR(version.interface.Accept(*call.signature_, request.inputs));
  }

  call.queue = call.is_shadow_ ? &live.traffic->shadow_queue : &live.traffic->queue;
  // max_streams already bounds stream requests, and refusing one would lose its stream's state.
  call.must_run = request.stream != nullptr;
  call.max_queue = call.must_run || call.is_part ? SIZE_MAX : version.config->max_queue;
  call.priority = request.priority;
  call.max_workers = version.config->max_workers;
  call.bytes += BytesIn(request.inputs);
  SetBatching(call);
  if (call.is_part) return absl::OkStatus();
  call.due = request.deadline;
  const int64_t limit = version.config->max_request_size;
  if (limit == 0 || std::cmp_less_equal(call.bytes, limit)) return absl::OkStatus();
  return ResourceExhausted("the inputs take ", call.bytes, " bytes, and max_request_size is ",
                           limit);
}

void Dispatcher::SetBatching(PredictCall& call) {
  const LiveVersion& live = *call.live_;
  const Version& version = live.version;
  const Values& inputs = call.request.inputs;
  const bool is_default_method = call.signature_ == version.interface.signatures().data();
  const bool in_stream = call.request.stream != nullptr;
  call.rows = is_default_method && !in_stream && !live.batching->stopped() ? RowsOf(inputs) : 0;
  if (call.rows > 0) call.form_ = FormOf(version, inputs);
  if (call.rows == 0 || !live.batching->Allows(call.form_)) return;
  call.batch_key = BatchKey(version, *live.batching, call.form_, inputs);
  for (const std::string& output : call.wanted_) absl::StrAppend(&call.batch_key, output, ",");
  call.max_rows = version.config->batching.max_size;
  call.max_wait = version.config->batching.max_wait;
  call.max_tokens = version.config->batching.max_tokens;
  const int64_t length = LengthOf(version.padding, inputs);
  if (version.padding.is_free) {
    call.tokens = call.rows * length;
  } else {
    call.length = length;
  }
}

void Dispatcher::Enqueue(std::span<PredictCall* const> calls) {
  std::vector<std::pair<PredictCall*, absl::Status>> refused;
  {
    const absl::MutexLock lock(mutex_);
    for (PredictCall* call : calls) {
      std::vector<Job*> evicted;
      if (absl::Status added = scheduler_.Add(*call, evicted); !added.ok())
        refused.emplace_back(call, std::move(added));
      for (Job* job : evicted) refused.emplace_back(static_cast<PredictCall*>(job), GaveWay());
    }
  }
  work_arrived_.Signal();
  for (const auto& [call, reason] : refused) call->Finish(reason);
}

void Dispatcher::Cancel(PredictCall& call) {
  call.cancelled_ = true;
  if (const std::shared_ptr<TaskCall> task = call.task_.lock())
    return task->Stop(call.WhyAbandoned());
  {
    const absl::MutexLock lock(mutex_);
    if (!scheduler_.Remove(call)) return;
  }
  work_arrived_.Signal();  // the calls behind it may be due sooner
  call.Finish(call.Abandoned(absl::Now()));
}

void Dispatcher::Refuse(PredictCall& call, ModelObserver& observer, const absl::Status& reason) {
  observer.OnRequest(reason.code(), absl::ZeroDuration());
  call.Log(0, reason, absl::ZeroDuration());
  call.request.inputs.clear();
  call.Respond(reason);
}

void Dispatcher::Refuse(PredictCall& call, std::shared_ptr<LiveVersion> version,
                        const absl::Status& reason) {
  call.arrival = absl::Now();
  call.live_ = std::move(version);
  call.Finish(reason);
}

void Dispatcher::Work(size_t worker) {
  pthread_setname_np(pthread_self(), "torchd-worker");
  SetOperatorThreads(options_.threads_per_worker);
  const BufferPool pool(options_.max_pooled_bytes / options_.workers);
  std::vector<Job*> batch;
  std::shared_ptr<Traffic> served;  // keeps `queue` alive
  Queue* queue = nullptr;
  absl::Duration spent;
  while (true) {
    {
      const absl::MutexLock lock(mutex_);
      if (queue != nullptr) {
        Scheduler::Charge(*queue, spent);
        if (queue->is_background()) --running_shadows_;
      }
      if (!Next(worker, batch)) {
        busy_since_[worker] = absl::InfinitePast();
        return;
      }
      queue = batch[0]->queue;
      if (queue->is_background()) ++running_shadows_;
    }

    Execution execution(batch, worker, idle_cores_);
    execution.Run();
    spent = absl::Now() - execution.started();
    if (served != execution.live().traffic) served = execution.live().traffic;
  }
}

bool Dispatcher::Next(size_t worker, std::vector<Job*>& batch) {
  const bool is_spare = std::cmp_greater_equal(worker, options_.workers);
  busy_since_[worker] = absl::InfiniteFuture();
  while (true) {
    const absl::Time now = absl::Now();
    if (is_spare && !AreHeld(options_.workers, now)) {
      work_arrived_.Signal();  // pass on a signal that may have been meant for another worker
      return false;
    }
    // A run cannot be interrupted, so shadows leave half of the workers free.
    const bool takes_shadows = !is_spare && running_shadows_ < std::max(1, options_.workers / 2);
    const absl::Time due = scheduler_.Take(stopping_ ? absl::InfiniteFuture() : now, batch,
                                           takes_shadows, /*only_unserved=*/is_spare,
                                           std::ranges::count(busy_since_, absl::InfiniteFuture()));
    if (!batch.empty()) {
      busy_since_[worker] = now;
      if (stopping_ && batch[0]->queue->is_background()) {
        for (Job* job : batch) static_cast<PredictCall*>(job)->cancelled_ = true;
      }
      // Wake an idle worker to take the remaining jobs, or to time a batch that is still filling.
      if (!scheduler_.empty()) work_arrived_.Signal();
      return true;
    }
    // Any remaining jobs are held back by max_workers, and a running worker will take them.
    if (stopping_) return false;
    work_arrived_.WaitWithDeadline(&mutex_, is_spare ? std::min(due, now + kSpareLooksEvery) : due);
  }
}

}  // namespace torchd
