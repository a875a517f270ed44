#include "core/dispatch/task_call.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "core/dispatch/dispatcher.h"
#include "core/dispatch/live_version.h"
#include "core/dispatch/task_calls.h"

namespace torchd {
namespace {

constexpr absl::Duration kTurnTime = absl::Milliseconds(1);
// A request's parts may fill each worker's running batch, and its next one.
constexpr int64_t kBatchesPerWorker = 2;
constexpr int64_t kMaxTokensPerBatch = 1 << 16;

int64_t TokensPerBatch(const ModelConfig& config) {
  return std::min(config.batching.max_tokens, kMaxTokensPerBatch);
}

}  // namespace

class TaskCall::Part final : public PredictCall {
 public:
  Part(std::shared_ptr<TaskCall> whole, size_t index) : index(index), whole_(std::move(whole)) {}

  const size_t index;
  int64_t load = 0;

 private:
  std::string Id() const override { return whole_->call_.Id(); }

  void Respond(absl::StatusOr<PredictResponse> response) override {
    std::exchange(whole_, nullptr)->Take(*this, response);
  }

  std::shared_ptr<TaskCall> whole_;
};

TaskCall::TaskCall(TaskCalls& owner, PredictCall& call, std::unique_ptr<TaskRun> run)
    : owner_(owner),
      call_(call),
      run_(std::move(run)),
      size_(run_->size()),
      max_load_(kBatchesPerWorker * owner.workers_ * TokensPerBatch(*call.live_->version.config)) {}

TaskCall::~TaskCall() = default;

bool TaskCall::HasRoomForPart() const {
  return failure_.ok() && next_ < size_ && load_ < max_load_;
}

void TaskCall::Advance() {
  absl::ReleasableMutexLock lock(mutex_);
  const size_t most = is_slow_to_prepare_ ? std::min(owner_.preparers_.size(), size_ - next_) : 1;
  for (; HasRoomForPart() && turns_ < most; ++turns_) {
    owner_.preparers_.Post(call_.live_->traffic, call_.is_shadow_ ? INT32_MIN : call_.priority,
                           [self = shared_from_this()] { self->Prepare(); });
  }
  if (turns_ > 0 || !parts_.empty() || std::exchange(is_finished_, true)) return;
  const absl::Status failure = failure_;
  if (started_ != absl::InfiniteFuture()) call_.started_ = started_;
  lock.Release();
  Finish(failure);
}

void TaskCall::Stop(const absl::Status& reason) {
  std::vector<std::shared_ptr<Part>> parts;
  {
    const absl::MutexLock lock(mutex_);
    if (!failure_.ok()) return;
    failure_ = reason;
    for (const auto& [index, part] : parts_) parts.push_back(part);
  }
  for (const std::shared_ptr<Part>& part : parts) owner_.dispatcher_.Cancel(*part);
}

void TaskCall::Prepare() {
  const absl::Time start = absl::Now();
  std::vector<std::shared_ptr<Part>> made;
  absl::Status prepared = call_.IsAbandoned() ? call_.WhyAbandoned() : absl::OkStatus();
  while (prepared.ok()) {
    size_t index = 0;
    {
      const absl::MutexLock lock(mutex_);
      const bool is_late = absl::Now() - start > kTurnTime;
      is_slow_to_prepare_ |= is_late;
      if (!HasRoomForPart() || is_late) break;
      index = next_++;
    }
    const absl::StatusOr<std::shared_ptr<Part>> part = MakePart(index);
    prepared = part.status();
    if (!part.ok() || *part == nullptr) continue;
    const absl::MutexLock lock(mutex_);
    (*part)->cancelled_ = !failure_.ok();
    parts_[index] = made.emplace_back(*part);
    load_ += (*part)->load;
  }
  if (!prepared.ok()) Stop(prepared);
  std::vector<PredictCall*> calls;
  calls.reserve(made.size());
  for (const std::shared_ptr<Part>& part : made) calls.push_back(part.get());
  owner_.dispatcher_.SubmitParts(calls, call_.live_);
  {
    const absl::MutexLock lock(mutex_);
    --turns_;
    if (run_->output().empty()) started_ = std::min(started_, start);
  }
  Advance();
}

absl::StatusOr<std::shared_ptr<TaskCall::Part>> TaskCall::MakePart(size_t index) {
  const Version& version = call_.live_->version;
  ABSL_ASSIGN_OR_RETURN(Values inputs, run_->Prepare(index, *version.budget));
  if (run_->output().empty()) {
    ABSL_RETURN_IF_ERROR(run_->Take(index, {}));
    return nullptr;
  }
  auto part = std::make_shared<Part>(shared_from_this(), index);
  part->is_part = true;
  part->is_shadow_ = call_.is_shadow_;
  part->shadow_has_ended_ = call_.shadow_has_ended_;
  if (inputs[0].name == "input_ids") part->tokens = inputs[0].tensor()->numel();
  // An image counts as its share of a batch.
  const int64_t batch = TokensPerBatch(*version.config);
  part->load = std::clamp<int64_t>(
      part->tokens, batch / std::max<int64_t>(version.config->batching.max_size, 1) + 1, batch + 1);
  part->request = {.model = call_.request.model,
                   .inputs = std::move(inputs),
                   .outputs = {run_->output()},
                   .deadline = call_.request.deadline,
                   .priority = call_.priority};
  // The first part stands for the request when the Scheduler judges whether it can be in time.
  if (index == 0) {
    part->request.start_by = call_.request.start_by;
    part->due = call_.request.deadline;
  }
  return part;
}

void TaskCall::Take(Part& part, const absl::StatusOr<PredictResponse>& response) {
  const absl::Status taken =
      response.ok() ? run_->Take(part.index, response->outputs) : response.status();
  if (!taken.ok()) Stop(taken);
  {
    const absl::MutexLock lock(mutex_);
    if (part.started_ != absl::Time()) started_ = std::min(started_, part.started_);
    load_ -= part.load;
    parts_.erase(parts_.find(part.index));
  }
  Advance();
}

void TaskCall::Finish(const absl::Status& failure) {
  absl::StatusOr<Values> outputs = failure.ok() ? run_->Finish(call_.request.outputs) : failure;
  run_.reset();
  if (outputs.ok() || kModelFailed.IsOn(failure))
    call_.Count(outputs.ok() ? &*outputs : nullptr, [this] { return call_.CopyInputs(); });
  if (outputs.ok()) {
    if (call_.IsDueForSample()) call_.KeepSample(call_.CopyInputs(kItemsInProbe));
    const absl::Status kept =
        Interface::KeepWanted(*call_.signature_, call_.request.outputs, *outputs);
    if (!kept.ok()) outputs = kept;
  }
  owner_.Remove(call_.queue, *this);
  if (!outputs.ok()) return call_.Finish(outputs.status());
  call_.Finish(
      PredictResponse{.outputs = *std::move(outputs), .run_time = absl::Now() - call_.started_});
}

}  // namespace torchd
