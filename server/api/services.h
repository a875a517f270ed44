// The gRPC services. Each only translates: the rules are in core/serving.
#pragma once

#include <cstdint>
#include <memory>

#include "grpcpp/impl/service_type.h"

#include "core/serving/registry.h"
#include "server/access/access.h"
#include "server/api/open_inference/catalog.h"
#include "server/api/open_inference/grpc_stream.h"
#include "server/bucket/fleet.h"
#include "server/repository/repository.h"

namespace torchd {

std::unique_ptr<grpc::Service> MakeInferenceService(Registry& registry, const Access& access);

std::unique_ptr<grpc::Service> MakeOpenService(const oip::Catalog& catalog, OpenStreams& streams,
                                               const Access& access);

struct AdminOptions {
  Fleet* fleet = nullptr;  // must be set
  bool allow_module_upload = false;
  uint64_t max_upload_bytes = uint64_t{16} << 30U;
  size_t versions_to_reuse = 1;  // how many versions an upload may take unchanged chunks from
};

std::unique_ptr<grpc::Service> MakeAdminService(Registry& registry, Repository& repository,
                                                const Access& access, const AdminOptions& options);

}  // namespace torchd
