// Pairs a checkpoint's names with a module's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"

#include "core/checkpoint/fit.h"

namespace torchd {

// Refers to the spec and the entries that it was made from.
struct Match {
  absl::flat_hash_map<std::string_view, const StoredTensor*> sources;  // by the module's name
  std::vector<const TensorSpec*> missing;
  std::vector<std::string> unknown, tied, kept, absent, ignored, notes;
  bool may_be_in_code = false;  // an unknown tensor may be compiled into the code
  bool is_ambiguous = false;    // the names match as they are, and in another way once renamed

  size_t mismatches() const { return missing.size() + unknown.size(); }
};

// The first full match, trying exact names first; or else the nearest miss.
Match BestMatch(const StateSpec& spec, const std::vector<StoredTensor>& entries,
                const FitOptions& options);

}  // namespace torchd
