#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "server/http/exchange.h"

namespace torchd {

// "/v2/my%20model/" gives "v2" and "my model".
std::vector<std::string> SegmentsOf(std::string_view path);

inline bool IsPath(std::span<const std::string> path,
                   std::initializer_list<std::string_view> words) {
  return std::ranges::equal(path, words);
}

// The value of `name`, if the body is a URL-encoded form that starts with that field.
std::optional<std::string> FormFieldIn(const HttpRequest& request, std::string_view name);

// The body, or its only part if it is multipart/form-data.
absl::StatusOr<std::string_view> FileIn(const HttpRequest& request);

// Undoes the body's Content-Encoding, if it has one: gzip or deflate.
absl::Status Decompress(HttpRequest& request, uint64_t max_bytes);

}  // namespace torchd
