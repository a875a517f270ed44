// The streams that send files and events. All block.
#pragma once

#include "core/base/status.h"
#include "core/serving/registry.h"
#include "server/api/grpc/blocking.h"
#include "torchd/v1/admin.pb.h"

namespace torchd {

absl::Status SendStateDict(Registry& registry, const v1::DownloadStateDictRequest& request,
                           BlockingWriter<v1::DownloadStateDictResponse>& stream);
absl::Status SendModule(Registry& registry, const v1::ExportModuleRequest& request,
                        BlockingWriter<v1::ExportModuleResponse>& stream);
absl::Status SendEvents(Registry& registry, const v1::WatchEventsRequest& request,
                        BlockingWriter<v1::WatchEventsResponse>& stream);

}  // namespace torchd
