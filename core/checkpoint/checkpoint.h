#pragma once

#include <map>
#include <memory>
#include <string>

#include "ATen/core/Tensor.h"
#include "absl/status/statusor.h"

#include "core/format/byte_source.h"
#include "core/format/safetensors.h"

namespace torchd {

using StateDict = std::map<std::string, at::Tensor>;

struct Checkpoint {
  StateDict tensors;
  Metadata metadata;
};

// One tensor of a safetensors file, in memory of its own that belongs to no scope.
absl::StatusOr<at::Tensor> ReadTensor(const ByteSource& file, const SafetensorsEntry& entry);

// The checkpoint as a safetensors file. The result refers to the tensors and copies only those that
// are not dense. Tied tensors are written under each of their names, and kinds as annotations.
absl::StatusOr<std::unique_ptr<ByteSource>> AsSafetensors(const Checkpoint& checkpoint);

}  // namespace torchd
