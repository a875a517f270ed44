// Loads a model as the daemon would, into a store that is thrown away.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "server/repository/discovery.h"

namespace torchd {

struct Verdict {
  std::vector<std::string> versions;  // each that loaded, with its signature
  std::string problem;                // empty if nothing blocks it; may have several lines
  std::vector<std::string> notes;
  bool is_doubtful = false;  // the model loads, but fails on zeros of the types in its config.pbtxt
};

absl::StatusOr<Verdict> TryModel(const ModelLocation& location);

// Printable, with each line indented by this many spaces.
std::string Indented(std::string_view lines, size_t spaces);

}  // namespace torchd
