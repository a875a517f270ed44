// Picks a percentage of requests.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace torchd {

// Evenly spread: any run of requests has close to its share. Thread-safe.
class EvenSplit {
 public:
  bool Takes(double percent);

 private:
  std::atomic<uint64_t> count_ = 0;
};

// Whether `key` falls in `percent`. The result is the same in every process and release. A key that
// is taken stays taken as `percent` grows. Each `salt` orders the keys differently.
bool TakesKey(std::string_view key, int64_t salt, double percent);

}  // namespace torchd
