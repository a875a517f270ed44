// Parts a request's JSON from its tensors' data, which would take thirty times its size as a tree.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "nlohmann/json.hpp"

namespace torchd {

// The most values that are ever parsed as one tree.
inline constexpr size_t kMaxTreeValues = 100'000;

struct RequestOutline {
  struct Data {
    std::string_view text;  // not yet known to be valid JSON
    size_t values = 0;      // about
  };

  // Where an input's "data" was a list, it is now {"apart": N}, for the Nth of `data`.
  nlohmann::json json;
  std::vector<Data> data;
};

// The result refers to `text`.
absl::StatusOr<RequestOutline> OutlineOf(std::string_view text);

}  // namespace torchd
