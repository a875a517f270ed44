#pragma once

#include "core/base/status.h"
#include "core/config/model_config.h"
#include "torchd/v1/model.pb.h"

namespace torchd {

// Fills in the defaults, but does not validate the result.
absl::StatusOr<ModelConfig> FromProto(const v1::ModelConfig& proto);

}  // namespace torchd
