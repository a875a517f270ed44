#pragma once

#include <sys/types.h>

namespace torchd {

// While it lives, the calling thread's heavy work uses only time that no other thread wants
// (SCHED_IDLE), so a request never waits for a core. When that starves it, it goes back to its own
// priority. Going back needs CAP_SYS_NICE or an RLIMIT_NICE; without either this does nothing.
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
