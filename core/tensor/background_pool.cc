#include "core/tensor/background_pool.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "core/tensor/pacer.h"
#include "core/tensor/threads.h"

namespace torchd {
namespace {

constexpr absl::Duration kMaxIdleTime = absl::Seconds(2);

}  // namespace

BackgroundPool::~BackgroundPool() {
  std::vector<std::thread> threads;
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    threads.swap(threads_);
    if (retired_.joinable()) threads.push_back(std::move(retired_));
    changed_.SignalAll();
  }
  for (std::thread& thread : threads) thread.join();
}

void BackgroundPool::Post(Task task) {
  const absl::MutexLock lock(mutex_);
  Add(std::move(task));
}

bool BackgroundPool::TryStart(Task task) {
  const absl::MutexLock lock(mutex_);
  if (unfinished_ >= max_threads_) return false;
  Add(std::move(task));
  return true;
}

void BackgroundPool::Add(Task task) {
  tasks_.push_back(std::move(task));
  if (threads_.size() < std::min(++unfinished_, max_threads_) && !stopping_) {
    threads_.emplace_back(&BackgroundPool::Work, this);
  }
  changed_.Signal();
}

void BackgroundPool::Work() {
  pthread_setname_np(pthread_self(), name_.c_str());
  BecomeBackgroundThread();
  for (bool has_run_task = false;;) {
    Task task;
    std::thread retired;
    {
      const absl::MutexLock lock(mutex_);
      if (std::exchange(has_run_task, false)) --unfinished_;
      for (bool was_idle = false; tasks_.empty() && !stopping_ && !retired_.joinable();) {
        if (threads_.size() == 1) {
          changed_.Wait(&mutex_);
          was_idle = false;
        } else if (was_idle) {
          return Retire();
        } else {
          was_idle = changed_.WaitWithTimeout(&mutex_, kMaxIdleTime);
        }
      }
      if (!tasks_.empty()) {
        task = std::move(tasks_.front());
        tasks_.pop_front();
      } else if (stopping_) {
        return;
      } else {
        retired = std::move(retired_);
      }
    }
    if (retired.joinable()) {
      retired.join();
      continue;
    }
    const Paced paced;
    std::move(task)();
    has_run_task = true;
  }
}

void BackgroundPool::Retire() {
  const auto own = std::ranges::find(threads_, std::this_thread::get_id(), &std::thread::get_id);
  retired_ = std::move(*own);
  threads_.erase(own);
  changed_.Signal();
}

}  // namespace torchd
