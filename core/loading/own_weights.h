// Finds a module's own weights in its file, so that they can be read and shared like a
// checkpoint's.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"

#include "core/format/contents.h"

namespace torchd {

// Holds neither the file nor the module's tensors. Immutable.
class OwnWeights {
 public:
  // `loaded` are the module's tensors, and `file` is the module's archive. Nullopt if much of them
  // is not in the file as it is in memory, as when tensors are not contiguous.
  static std::optional<OwnWeights> Locate(const Contents& loaded, const SharedBytes& file);

  // The tensors, read from `file` where they lie in it.
  absl::StatusOr<Contents> In(const SharedBytes& file) const;

 private:
  Contents contents_;  // with data only for the tensors that were not found
  std::vector<std::optional<size_t>> members_;  // by tensor, an index into UncompressedMembers
};

}  // namespace torchd
