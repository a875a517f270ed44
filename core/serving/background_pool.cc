#include "core/serving/background_pool.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "core/serving/pacer.h"
#include "core/serving/threads.h"

namespace torchd {

BackgroundPool::~BackgroundPool() {
  std::vector<std::thread> threads;
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    threads.swap(threads_);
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
  for (bool finished_one = false;; finished_one = true) {
    Task task;
    {
      const absl::MutexLock lock(mutex_);
      if (finished_one) --unfinished_;
      while (tasks_.empty() && !stopping_) changed_.Wait(&mutex_);
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    const Paced paced;
    std::move(task)();
  }
}

}  // namespace torchd
