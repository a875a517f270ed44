// The C++ client. This header is public, with proto/values.h and the messages that they include.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "torchd/v1/admin.pb.h"
#include "torchd/v1/inference.pb.h"

namespace torchd::client {

// Called as a transfer goes, on the calling thread.
using Progress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

struct ChangeOptions {
  std::string request_id;             // a retry with the same one gets the first answer
  std::optional<int64_t> if_current;  // ABORTED unless this version is current
};

struct PushOptions {
  ChangeOptions change;
  bool automatic = false;  // a trainer's push, which is only staged while the model is held
  Progress progress;
};

struct PullOptions {
  int64_t version = 0;  // 0 is the current one
  Progress progress;
};

struct Pulled {
  v1::VersionInfo version;
  v1::FileInfo file;  // its name is the path that was written
};

// Requests that share the model's state, on one version. Destroying it closes it. Not thread-safe.
class PredictStream {
 public:
  virtual ~PredictStream() = default;

  // Only the first request needs to name the model. After one has failed, so does every other.
  virtual absl::StatusOr<v1::PredictResponse> Predict(const v1::PredictRequest& request) = 0;
};

// Thread-safe, and cheap to copy: copies share one connection, made at the first call. Every call
// blocks. Statuses carry the server's code and message.
class Client {
 public:
  // `address` is HOST:PORT, or any other gRPC target.
  explicit Client(const std::string& address);

  // A copy whose calls each have this long. There is no limit otherwise.
  Client WithTimeout(absl::Duration timeout) const;

  absl::StatusOr<v1::PredictResponse> Predict(const v1::PredictRequest& request) const;
  // The timeout is for the whole stream.
  std::unique_ptr<PredictStream> OpenStream() const;
  absl::StatusOr<v1::GetModelResponse> GetModel(const std::string& model,
                                                int64_t version = 0) const;
  absl::StatusOr<v1::ListModelsResponse> ListModels() const;
  absl::StatusOr<v1::ListVersionsResponse> ListVersions(const std::string& model) const;

  absl::StatusOr<v1::Change> Load(
      const std::string& model, const ChangeOptions& options = {},
      const std::optional<v1::ModelConfig>& config = std::nullopt) const;
  absl::StatusOr<v1::Change> Unload(const std::string& model,
                                    const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Activate(const std::string& model, int64_t version,
                                      const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Rollback(const std::string& model,
                                      const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Resume(const std::string& model,
                                    const ChangeOptions& options = {}) const;

  // For both, a folder stands for the model.safetensors in it. Push returns when the version
  // serves. Pull checks the digest, and replaces the file only once it has all of it.
  absl::StatusOr<v1::Change> Push(const std::string& model, const std::filesystem::path& path,
                                  const PushOptions& options = {}) const;
  absl::StatusOr<Pulled> Pull(const std::string& model, const std::filesystem::path& path,
                              const PullOptions& options = {}) const;

  absl::StatusOr<v1::InspectModuleResponse> Inspect(const std::string& model,
                                                    int64_t version = 0) const;

  // As Pull, for a TorchScript file with the weights inside. A folder stands for its model.pt.
  absl::StatusOr<Pulled> Export(const std::string& model, const std::filesystem::path& path,
                                const PullOptions& options = {}) const;

 private:
  struct Connection;
  class Call;
  class Stream;

  std::shared_ptr<const Connection> connection_;
  absl::Duration timeout_ = absl::InfiniteDuration();
};

}  // namespace torchd::client
