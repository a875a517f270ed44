// Reads TorchScript files. Internal to core/module/script.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "ATen/core/ivalue.h"

#include "core/base/status.h"
#include "core/format/byte_source.h"

namespace torchd {

using ScriptObject = c10::intrusive_ptr<c10::ivalue::Object>;

struct ScriptArchive {
  ScriptObject root;
  std::unordered_map<std::string, std::string> extra_files;

  // The example arguments of `forward`, if it was traced. The tensors have shapes but no data.
  std::vector<c10::IValue> traced_inputs;
};

absl::StatusOr<ScriptArchive> ReadScriptArchive(const ByteSource& file, c10::Device device);

}  // namespace torchd
