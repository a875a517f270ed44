// How requests of different lengths share a batch.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace torchd {

struct Pad {
  int64_t dim = 1;
  double value = 0;
};

// By the module's own names.
struct Padding {
  std::map<std::string, Pad> inputs;
  std::map<std::string, std::vector<int64_t>> outputs;  // the dimensions to trim
  bool is_free = false;                                 // the module skips it, by RowLengths
};

// While it exists, tells a module on this thread how much of each row of its batch is not padding.
class RowLengths {
 public:
  explicit RowLengths(std::vector<int64_t> lengths);
  RowLengths(const RowLengths&) = delete;
  RowLengths& operator=(const RowLengths&) = delete;
  ~RowLengths();

  // Empty if nothing was padded.
  static std::span<const int64_t> Current();

 private:
  const std::vector<int64_t> lengths_;
};

}  // namespace torchd
