// Loads a model as the daemon would, into a store that is thrown away.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "server/repository/discovery.h"

namespace torchd {

// Removed, with all that is in it, when this is destroyed.
class ScratchFolder {
 public:
  // Throws if it cannot be made.
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

struct Verdict {
  std::vector<std::string> versions;  // each that loaded, with its signature
  std::string problem;                // empty if nothing blocks it; may have several lines
  std::vector<std::string> notes;
};

absl::StatusOr<Verdict> TryModel(const ModelLocation& location);

// Printable, with each line indented by this many spaces.
std::string Indented(std::string_view lines, size_t spaces);

}  // namespace torchd
