// Saves and loads tensors, alone or in lists and dicts. Public; see docs/reference/library.md.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"

#include "core/format/nested.h"
#include "core/format/safetensors.h"
#include "core/tensor/kind.h"

namespace torchd {

using Tree = Nested<at::Tensor>;

// Both write safetensors, with a shared tensor stored once. The file appears whole or not at all.
absl::Status SaveTree(const Tree& tree, const std::filesystem::path& file,
                      const Metadata& metadata = {});
absl::StatusOr<std::string> SaveTreeToBytes(const Tree& tree, const Metadata& metadata = {});

struct LoadTreeOptions {
  c10::Device device = c10::kCPU;
  // If unset, the kinds that the file names are treated as unrelated.
  std::optional<KindHierarchy> kinds;
};

struct LoadedTree {
  Tree tree;
  Metadata metadata;
  std::vector<std::string> notes;  // describes whatever was skipped
};

// Both read every format in docs/reference/checkpoints.md. `path` may be a shard index, or a
// folder.
absl::StatusOr<LoadedTree> LoadTree(const std::filesystem::path& path,
                                    const LoadTreeOptions& options = {});
absl::StatusOr<LoadedTree> LoadTreeFromBytes(std::string bytes,
                                             const LoadTreeOptions& options = {});

}  // namespace torchd
