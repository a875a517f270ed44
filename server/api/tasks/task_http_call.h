// One request on a route for texts and images.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/serving/registry.h"
#include "server/access/access.h"
#include "server/api/tasks/translation.h"

namespace torchd::api {

// What a path says.
struct TaskTarget {
  const TaskRoute* route;
  std::string_view method;  // see ChooseModel
  std::string model;        // if it is empty, the body may name one
  std::string version;
};

// Returns at once, and replies later.
void StartTaskCall(Registry& registry, const Caller& caller, const TaskTarget& target,
                   const std::shared_ptr<HttpExchange>& exchange, uint64_t max_body_bytes);

}  // namespace torchd::api
