#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "server/http/exchange.h"

namespace torchd {

// "/v2/my%20model/" gives "v2" and "my model".
std::vector<std::string> SegmentsOf(std::string_view path);

// Undoes the body's Content-Encoding, if it has one: gzip or deflate.
absl::Status Decompress(HttpRequest& request, uint64_t max_bytes);

}  // namespace torchd
