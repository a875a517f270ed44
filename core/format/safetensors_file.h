// Reads and writes whole safetensors files, including the metadata keys __torchd__ and __r__.
#pragma once

#include "core/base/status.h"
#include "core/format/contents.h"

namespace torchd {

absl::StatusOr<Contents> ReadSafetensors(const SharedBytes& file);

struct WriteOptions {
  bool share_ties = false;    // store a tied tensor once; other readers see only its first name
  bool plain_dtypes = false;  // never store complex tensors as bytes, even for R
};

// The same bytes as the safetensors library writes, except that a file for R keeps its tensors'
// order. The result reads the tensors' data lazily.
absl::StatusOr<SharedBytes> WriteSafetensors(Contents contents, const WriteOptions& options = {});

}  // namespace torchd
