// Whole safetensors files, with what torchd and R say in their metadata.
#pragma once

#include "absl/status/statusor.h"

#include "core/format/contents.h"

namespace torchd {

absl::StatusOr<Contents> ReadSafetensors(const SharedBytes& file);

struct WriteOptions {
  bool share_ties = false;  // store a tied tensor once; other readers see only its first name
  bool plain_dtypes =
      false;  // even where the metadata is R's, do not store complex tensors R's way
};

// The reference writer's bytes, unless the metadata is R's: then the tensors keep their order. The
// result reads the tensors' data as it is read.
absl::StatusOr<SharedBytes> WriteSafetensors(Contents contents, const WriteOptions& options = {});

}  // namespace torchd
