#pragma once

#include "core/base/status.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

// Answers ChooseFiles from the request alone. It reads no disk, and keeps no state between calls.
absl::Status ChooseFiles(const v1::ChooseFilesRequest& request, v1::ChooseFilesResponse& reply);

}  // namespace torchd
