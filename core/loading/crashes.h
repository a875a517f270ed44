// Sets aside the files that ended a daemon while they were being loaded, so that a restart does not
// end the same way.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "core/base/status.h"
#include "core/store/records.h"
#include "core/version/activity.h"

namespace torchd {

// The crash handler leaves an empty marker file in `folder`. If `folder` is empty, nothing is set
// aside. Thread-safe.
class Crashes {
 public:
  explicit Crashes(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // A crash while the result exists sets the record's files aside. With `blames_module`, the module
  // and config are set aside with any weights.
  // REQUIRES: `model` outlives the result.
  Activity Loading(const std::string& model, const VersionRecord& record, bool blames_module) const;

  // FAILED_PRECONDITION if the record's files are set aside.
  absl::Status CheckNotSetAside(const std::string& model, const VersionRecord& record) const;

  // Lets all of the model's files be tried again.
  void Forgive(const std::string& model) const;

 private:
  std::filesystem::path MarkerOf(const std::string& model, const VersionRecord& record,
                                 bool blames_module) const;

  const std::filesystem::path folder_;
};

}  // namespace torchd
