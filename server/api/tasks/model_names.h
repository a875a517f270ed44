// How the routes for texts and images name a model and its version.
#pragma once

#include <string>
#include <string_view>

#include "core/serving/registry.h"
#include "server/access/access.h"

namespace torchd::api {

struct ModelChoice {
  std::string model;
  std::string version;  // a number or a label; empty for the current version
};

// `name` is NAME, NAME:LABEL or NAME:NUMBER, and a model of exactly that name wins. An empty name
// means the only model that the caller may use whose current version has the task `method`, or any
// task if that is empty. Fails unless the caller has `roles` for the model, which need not exist.
absl::StatusOr<ModelChoice> ChooseModel(const Registry& registry, const Caller& caller, Roles roles,
                                        const std::string& name, std::string_view method);

}  // namespace torchd::api
