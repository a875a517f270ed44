// Models, their answers and their memory, as text for people.
#pragma once

#include <string>

#include "client/cpp/client.h"
#include "core/base/status.h"

namespace torchd::cli {

std::string ForPeople(const v1::ListModelsResponse& reply);
std::string ForPeople(const v1::ListVersionsResponse& reply);
std::string ForPeople(const v1::GetModelResponse& reply);
std::string ForPeople(const v1::InspectModuleResponse& reply);
std::string ForPeople(const v1::GetMemoryResponse& memory);
std::string ForPeople(const client::Pulled& pulled);

absl::StatusOr<std::string> ForPeople(const v1::PredictResponse& reply);

}  // namespace torchd::cli
