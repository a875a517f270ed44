// Saves a module's parameters and buffers, and loads them. Public; see docs/reference/library.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/checkpoint/fit.h"
#include "core/checkpoint/tree.h"
#include "core/module/state_layout.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace torchd {

class ScriptModule;

// Refers to the tensors that the module has at construction.
class ModuleState {
 public:
  enum class Mode : uint8_t {
    kCopy,   // into the module's memory
    kAdopt,  // the module's tensors take over the memory that was loaded
  };

  struct LoadOptions {
    Mode mode = Mode::kCopy;
    std::optional<c10::Device> device;  // with kAdopt, moves the state there
    FitOptions fit;
    std::optional<KindHierarchy> kinds;  // as for LoadTree
  };

  struct Loaded {
    Metadata metadata;
    std::vector<std::string> notes;  // describes each adjustment that was made
  };

  explicit ModuleState(const torch::nn::Module& module);
  explicit ModuleState(const ScriptModule& module);

  // A dict of the tensors by their dotted names, to save as part of a larger tree.
  absl::StatusOr<Tree> AsTree() const;

  absl::Status Save(const std::filesystem::path& file, const Metadata& metadata = {}) const;
  absl::StatusOr<std::string> SaveToBytes(const Metadata& metadata = {}) const;

  // Both fit and check the checkpoint as the daemon does. On failure the module is unchanged. It
  // keeps its ties, dtypes and requires_grad. REQUIRES: no other thread is using the module.
  absl::StatusOr<Loaded> Load(const std::filesystem::path& path, const LoadOptions& options) const;
  absl::StatusOr<Loaded> LoadFromBytes(std::string bytes, const LoadOptions& options) const;

 private:
  std::vector<StateLayout::Entry> entries_;
  std::string fixed_reason_;
};

}  // namespace torchd
