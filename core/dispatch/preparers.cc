#include "core/dispatch/preparers.h"

#include <pthread.h>

#include <utility>

#include "absl/time/clock.h"

#include "core/tensor/threads.h"

namespace torchd {

struct Preparers::Turn : Job {
  std::shared_ptr<Traffic> model;  // owns the job's queue
  absl::AnyInvocable<void() &&> work;
};

Preparers::Preparers(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back(&Preparers::Work, this);
}

Preparers::~Preparers() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    work_arrived_.SignalAll();
  }
  for (std::thread& thread : threads_) thread.join();
}

void Preparers::Post(std::shared_ptr<Traffic> model, int32_t priority,
                     absl::AnyInvocable<void() &&> work) {
  const Job job{.queue = &model->preparing, .max_queue = SIZE_MAX, .priority = priority};
  std::vector<Job*> evicted;
  const absl::MutexLock lock(mutex_);
  scheduler_.Add(*new Turn{job, std::move(model), std::move(work)}, evicted).IgnoreError();
  work_arrived_.Signal();
}

void Preparers::Work() {
  pthread_setname_np(pthread_self(), "torchd-prepare");
  SetOperatorThreads(1);
  std::vector<Job*> taken;
  while (true) {
    {
      const absl::MutexLock lock(mutex_);
      while (scheduler_.empty() && !stopping_) work_arrived_.Wait(&mutex_);
      if (scheduler_.empty()) return;
      scheduler_.Take(absl::Now(), taken);
    }
    const std::unique_ptr<Turn> turn(static_cast<Turn*>(taken[0]));
    const absl::Time start = absl::Now();
    std::exchange(turn->work, nullptr)();
    const absl::MutexLock lock(mutex_);
    Scheduler::Charge(*turn->queue, absl::Now() - start);
  }
}

}  // namespace torchd
