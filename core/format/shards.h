// A checkpoint's files: one, or an index and the shards that it names.
#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "core/format/derived_source.h"
#include "core/format/safetensors.h"

namespace torchd {

// What a model folder's module is called: TorchScript, AOTInductor, eager.
inline constexpr std::array kModuleFiles = {"model.pt", "model.pt2", "config.json"};

// What a checkpoint in a folder is called, the preferred first.
inline constexpr std::array kCheckpointNames = {"model.safetensors", "model.safetensors.index.json",
                                                "pytorch_model.bin", "pytorch_model.bin.index.json",
                                                "weights.pt",        "weights.pth"};

struct NamedBytes {
  std::string name;  // a shard's is as its index has it
  SharedBytes bytes;
};

struct ShardIndex {
  std::map<std::string, std::vector<std::string>> tensors;  // by shard
  Metadata metadata;
};

// Whether the file is JSON, and so an index if it is a checkpoint at all.
bool LooksLikeIndex(const ByteSource& file);

absl::StatusOr<ShardIndex> ReadShardIndex(const ByteSource& file);

// The file `name`, and after it its shards if it is an index. `open` takes names relative to that
// file's folder.
absl::StatusOr<std::vector<NamedBytes>> OpenWithShards(
    const std::string& name,
    absl::FunctionRef<absl::StatusOr<SharedBytes>(const std::string& name)> open);

// `path` itself; or for a folder, the file that CheckpointNameIn gives, or else the only one that
// is named like a checkpoint.
absl::StatusOr<std::filesystem::path> FindCheckpoint(const std::filesystem::path& path);

// Whether it is named like an index or a whole checkpoint, and not like a trainer's other files.
bool IsNamedLikeCheckpoint(const std::string& name);

// Of a folder's files that are, the indexes; or with none, the rest.
std::vector<std::string> LikelyCheckpoints(const std::vector<std::string>& names);

// OpenWithShards, for what FindCheckpoint finds.
absl::StatusOr<std::vector<NamedBytes>> OpenCheckpointFiles(const std::filesystem::path& path);

// The file that the folder's config.json names as `transformers_weights`, or else the first of
// kCheckpointNames; empty if it has none. A saver that goes from one file to shards leaves that
// file behind, so a newer index wins.
absl::StatusOr<std::string> CheckpointNameIn(const std::filesystem::path& folder);

// The other checkpoints in `used`'s folder that were written after it, in order of name.
std::vector<std::string> NewerCheckpointsBeside(const std::filesystem::path& used);

}  // namespace torchd
