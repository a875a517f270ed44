// What each thread is doing with a model, for the last log line of a daemon that crashes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"

#include "core/module/value.h"

namespace torchd {

// Describes the calling thread's work while the object exists. Whatever `facts` points to must
// outlive the Activity.
class Activity {
 public:
  struct Facts {
    std::string_view model;
    int64_t version = 0;
    std::string request_ids;         // those that the clients gave
    const Values* inputs = nullptr;  // of a request; null while the version is being loaded
    std::string crash_marker;        // a file to create if a load ends the daemon
  };

  explicit Activity(Facts facts);
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;
  ~Activity();

  // Visits the calling thread's activity. If the thread has none, as with an operator's helper
  // threads, visits every thread's activity. Safe in a signal handler.
  static void ForEachSuspect(absl::FunctionRef<void(const Facts&)> visit);

 private:
  const Facts facts_;
  const Activity* outer_;
};

}  // namespace torchd
