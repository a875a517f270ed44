// Replies as JSON, for scripts.
#pragma once

#include <string>

#include "client/cpp/client.h"
#include "core/base/status.h"
#include "core/format/array.h"

namespace torchd::cli {

// One line. Fields have their names in the .proto files, and are present even when empty.
absl::StatusOr<std::string> AsJson(const google::protobuf::Message& reply);
absl::StatusOr<std::string> AsJson(const client::Pulled& pulled);
absl::StatusOr<std::string> AsJson(const v1::PredictResponse& reply);
std::string ErrorAsJson(const absl::Status& error);

// For any value but a tensor.
std::string ScalarAsJson(const PlainValue& value);

}  // namespace torchd::cli
