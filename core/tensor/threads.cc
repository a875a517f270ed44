#include "core/tensor/threads.h"

#include <sys/resource.h>
#include <unistd.h>

#include "ATen/Parallel.h"
#include "absl/base/no_destructor.h"
#include "absl/log/absl_log.h"
#include "c10/util/Exception.h"

namespace torchd {
namespace {

// Sends LibTorch's warnings to the log. By default they go to standard error, in another format.
class LoggedWarnings final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    ABSL_LOG_EVERY_N_SEC(WARNING, 1) << "LibTorch: " << warning.msg();
  }
};

constexpr int kBackgroundNiceness = 10;

}  // namespace

void SetOperatorThreads(int count) {
  // Force the thread's lazy initialisation, which would otherwise overwrite `count` later with the
  // last value that any thread set.
  at::get_num_threads();
  at::internal::lazy_init_num_threads();
  at::set_num_threads(count);
  static absl::NoDestructor<LoggedWarnings> warnings;
  c10::WarningUtils::set_warning_handler(warnings.get());
}

void BecomeBackgroundThread() {
  // Relative to the main thread's priority, as one background thread can start another.
  setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, getpid()) + kBackgroundNiceness);
  SetOperatorThreads(1);
}

}  // namespace torchd
