// An inference request over REST: JSON, and after it any tensors that are sent as bytes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/serving/registry.h"
#include "server/access/access.h"
#include "server/http/exchange.h"

namespace torchd {

// Returns at once, and replies later.
void StartRestCall(Registry& registry, const Caller& caller,
                   const std::shared_ptr<HttpExchange>& exchange, std::string model,
                   std::string_view version, uint64_t max_body_bytes);

}  // namespace torchd
