// TorchScript behind the Module interface.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "core/module/module.h"
#include "core/module/script/archive.h"

namespace torchd {

// A TorchScript object, and what is known about it besides its code.
struct ScriptSource {
  ScriptObject root;
  std::vector<Inspection::Part> parts;
  std::set<std::string> stray_weights;  // see AddStrayWeights
  std::vector<c10::IValue> traced_inputs;
  bool was_training = false;
  std::optional<Signature> signature;  // of `forward`, in place of what its schema tells
  bool as_written = false;             // see ScriptMethod::Needs
  bool has_fixed_sizes = false;        // see StateSpec
};

// REQUIRES: the object is in eval mode, and no method of it has run. May throw.
absl::StatusOr<LoadedModule> ServeScript(const ScriptSource& source, c10::Device device);

// Loads what torch.jit.save wrote, in eval mode.
absl::StatusOr<LoadedModule> LoadScriptModule(const ByteSource& file, c10::Device device);

// Saves the module in `file` again: in eval mode, on the CPU, and with `weights` unless null.
absl::StatusOr<std::string> ExportScriptModule(const ByteSource& file, const StateDict* weights);

}  // namespace torchd
