// What safetensors cannot say about tensors, kept in one metadata key. See docs/kinds.md.
#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"

#include "core/format/safetensors.h"

namespace torchd {

struct Annotations {
  std::map<std::string, std::string> kinds;  // by the checkpoint's names
};

absl::StatusOr<Annotations> ReadAnnotations(const Metadata& metadata);

// With nothing to say, removes the key.
void WriteAnnotations(const Annotations& annotations, Metadata& metadata);

}  // namespace torchd
