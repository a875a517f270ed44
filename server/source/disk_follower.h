// Finds the newest complete checkpoint that a trainer has written.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/config/model_config.h"
#include "core/format/model_layout.h"

namespace torchd {

// Not thread-safe.
class DiskFollower {
 public:
  struct Found {
    bool is_adapter_only() const { return IsAdapterFile(file.filename().native()); }

    std::string match;             // as the glob gave it; empty if nothing was found
    std::filesystem::path file;    // a checkpoint or an index
    std::filesystem::path folder;  // where the config.json that describes it is
    std::string stamp;             // of all its files
    bool has_adapter = false;
    bool is_marked = false;  // its marker was written after all its files

    bool operator==(const Found&) const = default;
  };

  explicit DiskFollower(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // With `settled`, passes over a checkpoint that has changed since the last look.
  Found Newest(const SourceConfig& source, bool settled);

  // The matches that are newer than `last` but were not taken, each with the reason.
  // REQUIRES: `found` is what Newest last gave.
  std::vector<std::string> PassedOver(const Found& found, const Followed& last) const;

  // Passes over a match until it changes, or until Forget.
  void Reject(const Found& found) { looks_[found.match] = {found.stamp, false}; }
  void Forget() { looks_.clear(); }

 private:
  struct Look {
    std::string stamp;
    std::optional<bool> is_whole;  // set once the answer is final for this stamp
    std::string problem;
  };

  void FindMatches(std::string pattern);
  Look LookAt(const std::filesystem::path& file, const std::string& marker, Look before,
              bool settled, Found& found) const;

  std::filesystem::path folder_;
  std::vector<std::string> matches_;   // from the last search, the newest first
  std::vector<std::string> strays_;    // what a trainer's folder holds besides its steps
  std::map<std::string, Look> looks_;  // from the last search, by match
  std::string reported_empty_;         // the pattern that was last said to match nothing
};

}  // namespace torchd
