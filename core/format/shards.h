// A checkpoint's files: one, or an index and the shards that it names.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"

#include "core/base/status.h"
#include "core/format/derived_source.h"
#include "core/format/distributed_index.h"
#include "core/format/safetensors.h"

namespace torchd {

// The file names of a module: TorchScript, a program or a package, and an eager module. A sentence
// model with its encoder in a subfolder may have only the last.
inline constexpr std::array kModuleFiles = {"model.pt", "model.pt2", "config.json", "modules.json"};

// The file names of a checkpoint, in order of preference.
inline constexpr std::array kCheckpointNames = {"model.safetensors", "model.safetensors.index.json",
                                                "pytorch_model.bin", "pytorch_model.bin.index.json",
                                                "weights.pt",        "weights.pth"};

struct NamedBytes {
  std::string name;  // for a shard, the name in the index
  SharedBytes bytes;
};

struct ShardIndex {
  std::map<std::string, std::vector<std::string>> tensors;  // by shard
  Metadata metadata;
};

// Where a folder's files are looked up: on the local disk, or on a client's.
class Disk {
 public:
  virtual ~Disk() = default;

  // Nothing if the path does not exist.
  virtual std::optional<absl::Time> Modified(const std::filesystem::path& path) const = 0;
  // Sorted. Empty if the folder cannot be read.
  virtual std::vector<std::string> NamesIn(const std::filesystem::path& folder) const = 0;
  virtual absl::StatusOr<SharedBytes> Open(const std::filesystem::path& path) const = 0;
};

const Disk& LocalDisk();

// Whether the file is a distributed checkpoint's index, or JSON. The only JSON that can be a
// checkpoint is a shard index.
bool LooksLikeIndex(const ByteSource& file);

absl::StatusOr<ShardIndex> ReadShardIndex(const ByteSource& file);

// Opens the file `name` and, if it is an index, its shards. `open` takes names relative to the
// folder of `name`.
absl::StatusOr<std::vector<NamedBytes>> OpenWithShards(
    const std::string& name,
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> open);

// For a file, `path` itself. For a folder, the file that FindCheckpointIn gives.
absl::StatusOr<std::filesystem::path> FindCheckpoint(const std::filesystem::path& path);

// The file that WeightsNameIn gives, or else the only file that is named like a checkpoint.
// Errors call the folder `label`.
absl::StatusOr<std::filesystem::path> FindCheckpointIn(const std::filesystem::path& folder,
                                                       std::string_view label, const Disk& disk);

// True for the name of an index or a whole checkpoint; false for a shard or an optimizer's state.
bool IsNamedLikeCheckpoint(const std::string& name);

// The names that pass IsNamedLikeCheckpoint. If any of them is an index, only the indexes.
std::vector<std::string> LikelyCheckpoints(const std::vector<std::string>& names);

// Calls FindCheckpoint, then OpenWithShards.
absl::StatusOr<std::vector<NamedBytes>> OpenCheckpointFiles(const std::filesystem::path& path);

// The file that the folder's config.json names as `transformers_weights`, or else the first of
// kCheckpointNames that exists, in a sentence model's folder for its encoder; empty if there is
// none. A newer shard index wins over a single file, because a saver that switches to shards leaves
// the old file behind.
absl::StatusOr<std::string> CheckpointNameIn(const std::filesystem::path& folder,
                                             const Disk& disk = LocalDisk());

// What StepWeightNames gives for the folder.
std::vector<std::string> StepWeightsIn(const std::filesystem::path& folder,
                                       const Disk& disk = LocalDisk());

// What AdapterNames gives for the folder.
std::vector<std::string> AdapterNamesIn(const std::filesystem::path& folder,
                                        const Disk& disk = LocalDisk());

// What CheckpointNameIn gives, or else the weights of the folder's adapter.
absl::StatusOr<std::string> WeightsNameIn(const std::filesystem::path& folder,
                                          const Disk& disk = LocalDisk());

// A file with one of the usual names stands for its whole folder, with any adapter in it.
bool StandsForFolder(std::string_view name);

// What WeightsNamedIn gives for the folder's config.json; empty if there is none.
absl::StatusOr<std::string> WeightsNamedByConfig(const std::filesystem::path& folder,
                                                 const Disk& disk = LocalDisk());

// The other checkpoints in `used`'s folder that were written after it, in order of name.
std::vector<std::string> NewerCheckpointsBeside(const std::filesystem::path& used,
                                                const Disk& disk = LocalDisk());

}  // namespace torchd
