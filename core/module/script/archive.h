// Reads TorchScript files. Internal to core/module/script.
#pragma once

#include <string>
#include <vector>

#include "ATen/core/ivalue.h"
#include "absl/status/statusor.h"

#include "core/format/byte_source.h"

namespace torchd {

struct ScriptArchive {
  c10::intrusive_ptr<c10::ivalue::Object> root;  // in eval mode, on the CPU

  // The arguments that `forward` was traced with, if it was. Only their types and shapes are saved:
  // the tensors have no data.
  std::vector<c10::IValue> traced_inputs;

  std::vector<std::string> differentiating_methods;  // those that call autograd themselves
};

absl::StatusOr<ScriptArchive> ReadScriptArchive(const ByteSource& file);

}  // namespace torchd
