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

// The keys are the module's own names for its inputs and outputs.
struct Padding {
  std::map<std::string, Pad> inputs;
  std::map<std::string, std::vector<int64_t>> outputs;  // the dimensions to trim
  bool is_free = false;  // the module uses RowLengths to skip padding
};

// For each row of a padded batch, its length before padding. Empty if no row was padded.
using RowLengths = std::span<const int64_t>;

// Work that a run may skip.
struct RunHints {
  RowLengths lengths;
  std::span<const std::string> outputs;  // see IsWanted; the module may give the others too
};

}  // namespace torchd
