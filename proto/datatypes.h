// The Open Inference Protocol's element types. Where a dtype is optional, none stands for BYTES.
#pragma once

#include <optional>
#include <string_view>

#include "inference/model_config.pb.h"

#include "core/base/status.h"
#include "core/format/dtype.h"

namespace torchd {

// "FP32"; empty for a dtype that the protocol lacks.
std::string_view DatatypeName(std::optional<DType> dtype);
absl::StatusOr<std::optional<DType>> ParseDatatype(std::string_view name);

inference::DataType ToDataType(std::string_view name);
absl::StatusOr<std::optional<DType>> FromDataType(inference::DataType type);

}  // namespace torchd
