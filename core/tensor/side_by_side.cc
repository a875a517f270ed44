#include "core/tensor/side_by_side.h"

#include <atomic>
#include <memory>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/notification.h"

#include "core/tensor/background_pool.h"

namespace torchd {

void RunSideBySide(absl::FunctionRef<void()> own, absl::FunctionRef<void()> other) {
  static absl::NoDestructor<BackgroundPool> helpers("torchd-helper", 2);
  struct Progress {
    std::atomic<bool> is_taken = false;
    absl::Notification done;
  };
  const auto progress = std::make_shared<Progress>();
  const auto run_other = [progress, other] {
    if (progress->is_taken.exchange(true)) return;
    other();
    progress->done.Notify();
  };
  helpers->TryStart(run_other);
  own();
  run_other();
  progress->done.WaitForNotification();
}

}  // namespace torchd
