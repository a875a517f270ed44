// Finds the newest complete checkpoint that a trainer has written.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "core/serving/model_config.h"

namespace torchd {

// Not thread-safe.
class Follower {
 public:
  struct Found {
    std::string match;           // as the glob gave it; empty if nothing was found
    std::filesystem::path file;  // a checkpoint or an index
    std::string stamp;           // of all its files

    bool operator==(const Found&) const = default;
  };

  explicit Follower(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // With `settled`, passes over a checkpoint that has changed since the last look.
  Found Newest(const SourceConfig& source, bool settled);

  // Passes over a match until it changes, or until Forget.
  void Reject(const Found& found) { looks_[found.match] = {found.stamp, false}; }
  void Forget() { looks_.clear(); }

 private:
  struct Look {
    std::string stamp;
    std::optional<bool> is_whole;  // once it has been opened
  };

  std::filesystem::path folder_;
  std::map<std::string, Look> looks_;  // the last, by match
  std::string reported_empty_;         // the pattern that was last said to match nothing
};

}  // namespace torchd
