// The engine as a library, serving an eager module as "m". It answers x * scale * scale.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "absl/synchronization/notification.h"

#include "core/checkpoint/tree.h"
#include "core/serving/planners.h"
#include "core/serving/registry.h"
#include "core/store/file_system.h"
#include "tests/support/fake_clock.h"

namespace torchd::test {

// Where a run keeps a tensor as large as x, if x has an element above 100.
at::Tensor& Leaked();

// A negative x makes the module write to itself, and 50 makes it allocate without end.
class ScalerCall final : public PredictCall {
 public:
  explicit ScalerCall(float x);

  const absl::StatusOr<PredictResponse>& Wait();
  float Answer();

 private:
  void Respond(absl::StatusOr<PredictResponse> response) override;

  absl::StatusOr<PredictResponse> response_;
  absl::Notification done_;
};

class ScalerServer {
 public:
  // It serves nothing until Restore or Create.
  explicit ScalerServer(const std::filesystem::path& folder,
                        std::shared_ptr<FileSystem> files = std::make_shared<FileSystem>(),
                        int workers = 3);

  // The first version has a scale of 1.
  absl::Status Create(const ModelConfig& config = {}) const;
  absl::Status Push(float scale, const ChangeOptions& options = {},
                    const PushOptions& push = {}) const;
  // Pushes `extra` too, which the module does not use.
  absl::Status PushWith(float scale, Tree::Dict extra) const;
  // Pushes a file that is large enough for a head start, and lets it arrive in pieces.
  absl::Status Upload(float scale);
  float Answer(float x);

  // 0 if it is not serving.
  float Scale();

  FakeClock clock;
  std::unique_ptr<Store> store;
  Registry registry;
  std::shared_ptr<Model> model;
};

}  // namespace torchd::test
