// Structured fields that the JSON log attaches to a line.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace torchd {

// A field that does not apply is empty or 0.
struct LogFields {
  std::string model;
  int64_t version = 0;
  std::string request_id;
  std::string action;  // the event's action, or "predict"
  std::string author;  // who caused the event
  std::string code;    // the request's status code
  double seconds = 0;  // the request's duration
};

// Attaches `fields` to every line that this thread logs. REQUIRES: `fields` outlives the scope.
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
