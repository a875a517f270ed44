// The streams that bring files. Both block.
#pragma once

#include <cstdint>

#include "core/base/status.h"
#include "core/serving/registry.h"
#include "server/access/access.h"
#include "server/api/grpc/blocking.h"
#include "server/repository/repository.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

absl::Status ReceiveStateDict(Registry& registry, const Caller& caller, uint64_t max_bytes,
                              BlockingReader<v1::UploadStateDictRequest>& stream,
                              v1::Change& change);
absl::Status ReceiveModel(Registry& registry, Repository& repository, const Caller& caller,
                          uint64_t max_bytes, BlockingReader<v1::UploadModelRequest>& stream,
                          v1::Change& change);

}  // namespace torchd
