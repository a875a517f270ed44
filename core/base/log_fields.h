// What a log line is about, for a log that keeps such things apart from the words.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace torchd {

// Each is empty or 0 if it does not apply.
struct LogFields {
  std::string model;
  int64_t version = 0;
  std::string request_id;
  std::string action;  // an event's, or "predict"
  std::string author;  // an event's
  std::string code;    // a request's result
  double seconds = 0;  // and how long it took
};

// While it exists, what the thread logs has these fields. REQUIRES: they outlive it.
class LogScope {
 public:
  explicit LogScope(const LogFields& fields) : outer_(std::exchange(current, &fields)) {}
  LogScope(const LogScope&) = delete;
  LogScope& operator=(const LogScope&) = delete;
  ~LogScope() { current = outer_; }

  // Null outside any scope.
  static const LogFields* Current() { return current; }

 private:
  static inline thread_local const LogFields* current = nullptr;
  const LogFields* const outer_;
};

}  // namespace torchd
