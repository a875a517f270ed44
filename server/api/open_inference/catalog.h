// The protocol's calls other than inference, for both transports.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "inference/service.pb.h"

#include "core/base/status.h"
#include "core/serving/registry.h"
#include "server/access/access.h"
#include "server/repository/repository.h"

namespace torchd::oip {

inline constexpr std::string_view kMissingExtensions =
    "torchd lacks Triton's extensions for shared memory, tracing and log settings";

// Thread-safe. Only Load and Unload block.
class Catalog {
 public:
  Catalog(Registry& registry, Repository& repository, std::function<bool()> ready)
      : registry_(registry), repository_(repository), ready_(std::move(ready)) {}

  Registry& registry() const { return registry_; }
  bool ServerReady() const { return ready_(); }
  static inference::ServerMetadataResponse ServerMetadata();

  // The version that would answer a request to the model, or the reason why none would.
  absl::StatusOr<std::shared_ptr<LiveVersion>> Find(const Caller& caller, std::string_view model,
                                                    std::string_view version) const;

  absl::StatusOr<inference::ModelMetadataResponse> Metadata(const Caller& caller,
                                                            std::string_view model,
                                                            std::string_view version) const;
  absl::StatusOr<inference::ModelConfig> Config(const Caller& caller, std::string_view model,
                                                std::string_view version) const;

  // These leave out the models that the caller has no role for.
  absl::StatusOr<inference::ModelStatisticsResponse> Statistics(const Caller& caller,
                                                                std::string_view model,
                                                                std::string_view version) const;
  absl::StatusOr<inference::RepositoryIndexResponse> Index(const Caller& caller,
                                                           bool only_ready) const;

  // The transport must check for the admin role before it gives these calls a thread. `parameters`
  // has the names of the call's parameters.
  absl::Status Load(const std::string& model, std::span<const std::string> parameters,
                    const ChangeOptions& options) const;
  absl::Status Unload(const std::string& model, const ChangeOptions& options) const;

 private:
  Registry& registry_;
  Repository& repository_;
  const std::function<bool()> ready_;
};

}  // namespace torchd::oip
