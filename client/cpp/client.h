// The C++ client. This header is public, with proto/values.h and the messages that they include.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "torchd/v1/admin.pb.h"
#include "torchd/v1/inference.pb.h"

namespace torchd::client {

// Called as a transfer goes, on the calling thread.
using Progress = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

// What a daemon with TLS or an access file needs. The files are PEM, and are read once.
struct Security {
  bool tls = false;                   // implied by any of the next three
  std::filesystem::path server_ca;    // by default, the system's authorities
  std::filesystem::path client_cert;  // with its chain
  std::filesystem::path client_key;
  std::string token;
};

struct ChangeOptions {
  std::string request_id;             // a retry with the same id gets the first answer
  std::optional<int64_t> if_current;  // ABORTED unless this version is current
  std::string message;                // why, for the record
};

// admin.proto says what the members from `automatic` to `allow_non_finite` mean.
struct PushOptions {
  ChangeOptions change;
  bool automatic = false;
  bool dry_run = false;
  bool stage = false;
  std::vector<std::string> labels;
  bool partial = false;
  int64_t base_version = 0;
  std::string key;
  std::vector<std::string> ignore;
  bool allow_narrowing = false;
  bool allow_non_finite = false;
  bool allow_sparse = false;  // sends a file that has holes
  bool whole = false;         // sends every byte, without asking which the server has
  Progress progress;
};

struct PullOptions {
  int64_t version = 0;               // 0 is the current version
  bool fitted = false;               // one safetensors file, with the module's names and dtypes
  std::vector<std::string> tensors;  // one safetensors file with only these; '*' matches anything
  Progress progress;
};

struct Pulled {
  v1::VersionInfo version;
  v1::FileInfo file;                 // its name is the path that was written
  std::vector<v1::FileInfo> shards;  // likewise, if that file is an index
  std::vector<v1::FileInfo> assets;  // likewise, if the path is a folder
};

struct WatchOptions {
  std::string model;    // empty for all
  int64_t history = 0;  // how many stored events to start with
  bool history_only = false;
};

// Requests that share the model's state, on one version. Destroying it closes it. Not thread-safe.
class PredictStream {
 public:
  virtual ~PredictStream() = default;

  // Only the first request needs to name the model. Once a request fails, all later requests fail.
  virtual absl::StatusOr<v1::PredictResponse> Predict(const v1::PredictRequest& request) = 0;
};

// Thread-safe, and cheap to copy: copies share one connection, made at the first call. Every call
// blocks. Statuses carry the server's code and message.
class Client {
 public:
  // `address` is HOST:PORT, or any other gRPC target.
  explicit Client(const std::string& address);

  // Fails only if the files or the token are wrong. The connection is made at the first call.
  static absl::StatusOr<Client> Connect(const std::string& address, const Security& security);

  // A copy whose calls each have this long. There is no limit otherwise.
  Client WithTimeout(absl::Duration timeout) const;

  absl::StatusOr<v1::PredictResponse> Predict(const v1::PredictRequest& request) const;
  // The timeout is for the whole stream.
  std::unique_ptr<PredictStream> OpenStream() const;
  absl::StatusOr<v1::GetModelResponse> GetModel(const std::string& model,
                                                int64_t version = 0) const;
  absl::StatusOr<v1::GetModelResponse> GetModel(const std::string& model,
                                                const std::string& label) const;
  absl::StatusOr<v1::ListModelsResponse> ListModels() const;
  absl::StatusOr<v1::GetMemoryResponse> GetMemory() const;
  absl::StatusOr<v1::ListVersionsResponse> ListVersions(const std::string& model) const;
  absl::StatusOr<v1::VersionDiff> Diff(const std::string& model, int64_t before,
                                       int64_t after) const;

  absl::StatusOr<v1::GetFleetResponse> GetFleet() const;

  // Returns when every live member has the change or has failed to take it, or else after `wait`.
  // Members without the change are marked `behind`. ABORTED if the change has been rolled back
  // since. The timeout starts after `wait`.
  absl::StatusOr<v1::GetFleetResponse> AwaitFleet(const v1::Change& change,
                                                  absl::Duration wait) const;

  // Calls `on_event` until that returns false, or the stream ends.
  absl::Status Watch(const WatchOptions& options,
                     const std::function<bool(const v1::Event&)>& on_event) const;

  absl::StatusOr<v1::Change> Load(
      const std::string& model, const ChangeOptions& options = {},
      const std::optional<v1::ModelConfig>& config = std::nullopt) const;
  absl::StatusOr<v1::Change> Unload(const std::string& model,
                                    const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Delete(const std::string& model,
                                    const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Activate(const std::string& model, int64_t version,
                                      const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Rollback(const std::string& model,
                                      const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Resume(const std::string& model,
                                    const ChangeOptions& options = {}) const;

  // Version 0 removes the label, and 0 percent ends the canary or the shadow.
  absl::StatusOr<v1::Change> Label(const std::string& model, const std::string& label,
                                   int64_t version, const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Canary(const std::string& model, int64_t version, double percent,
                                    const ChangeOptions& options = {}) const;
  absl::StatusOr<v1::Change> Shadow(const std::string& model, int64_t version, double percent,
                                    const ChangeOptions& options = {}) const;

  // `path` is a checkpoint, a shard index, or a folder with one. It sends only the chunks that the
  // server lacks, and returns when the version serves. If the connection breaks it tries twice
  // more, under the same request id.
  absl::StatusOr<v1::Change> Push(const std::string& model, const std::filesystem::path& path,
                                  const PushOptions& options = {}) const;

  // As Push, for a model folder or a lone module file. The model need not exist.
  absl::StatusOr<v1::Change> Create(const std::string& model, const std::filesystem::path& path,
                                    const PushOptions& options = {}) const;

  // `path` is a file or a folder; shards need a folder. It checks the digests, and replaces no file
  // until it has all of them.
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
  class Upload;

  explicit Client(Connection connection);

  std::shared_ptr<const Connection> connection_;
  absl::Duration timeout_ = absl::InfiniteDuration();
};

}  // namespace torchd::client
