// Replies as text for people, and as JSON for scripts.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

#include "client/cpp/client.h"

namespace torchd::cli {

std::string ForPeople(const v1::ListModelsResponse& reply);
std::string ForPeople(const v1::ListVersionsResponse& reply);
std::string ForPeople(const v1::GetModelResponse& reply);
std::string ForPeople(const v1::InspectModuleResponse& reply);
std::string ForPeople(const client::Pulled& pulled);
std::string ForPeople(const v1::Change& change, std::string_view command);
absl::StatusOr<std::string> ForPeople(const v1::PredictResponse& reply);

// One line. Fields have their names in the .proto files, and are present even when empty.
absl::StatusOr<std::string> AsJson(const google::protobuf::Message& reply);
absl::StatusOr<std::string> AsJson(const client::Pulled& pulled);
absl::StatusOr<std::string> AsJson(const v1::PredictResponse& reply);
std::string ErrorAsJson(const absl::Status& error);

}  // namespace torchd::cli
