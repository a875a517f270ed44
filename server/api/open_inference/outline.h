// Separates a request's JSON from its tensors' data, which as a tree would take 30 times its size.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "nlohmann/json.hpp"

#include "core/base/status.h"

namespace torchd {

// The most values that are ever parsed as one tree.
inline constexpr size_t kMaxTreeValues = 100'000;

struct RequestOutline {
  struct Data {
    std::string_view text;  // not yet validated
    size_t values = 0;      // approximate
  };

  // Each input's "data" list is replaced with {"apart": N}, where N is an index into `data`.
  nlohmann::json json;
  std::vector<Data> data;
};

// The result refers to `text`. Does not use simdjson, whose index takes 8 bytes for each element.
absl::StatusOr<RequestOutline> OutlineOf(std::string_view text);

}  // namespace torchd
