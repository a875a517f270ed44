#pragma once

#include <sys/types.h>

namespace torchd {

// While this object lives, the calling thread runs as SCHED_IDLE whenever the cores have spare
// time, so that a request takes its core at once. If the cores are busy, the thread returns to its
// usual priority, so that a swap still finishes. Leaving SCHED_IDLE needs CAP_SYS_NICE or an
// RLIMIT_NICE; without either, this does nothing. All paced threads change together, so a short
// task is idle from its start if other work has just found spare time.
//
// A thread inherits SCHED_IDLE from the one that starts it, and would starve there. So a thread
// that paced work starts needs its own Paced. REQUIRES: a thread has one at a time.
class Paced {
 public:
  Paced();
  Paced(const Paced&) = delete;
  Paced& operator=(const Paced&) = delete;
  ~Paced();

 private:
  const pid_t thread_;
};

}  // namespace torchd
