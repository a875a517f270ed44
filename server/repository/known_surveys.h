// Saves hashing a large file again when only its neighbours have changed.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

#include "core/base/status.h"
#include "core/store/extents.h"
#include "server/folder/stamp.h"

namespace torchd {

// Remembers the files of one round of reading until the end of the next. Not thread-safe.
class KnownSurveys {
 public:
  void StartRound(bool forget_all) {
    earlier_ = std::exchange(latest_, {});
    if (forget_all) earlier_.clear();
  }

  // `stamp` is the file's from before `bytes` were opened.
  absl::StatusOr<Survey> Of(const std::filesystem::path& path, const std::string& stamp,
                            const SharedBytes& bytes) {
    if (bytes->size() < kSmallest || StampOf(path) != stamp) return SurveyOf(bytes);
    const Key key(path, stamp);
    latest_.insert(earlier_.extract(key));
    if (latest_.contains(key)) return latest_[key];
    ABSL_ASSIGN_OR_RETURN(Survey survey, SurveyOf(bytes));
    if (StampOf(path) == stamp) latest_[key] = survey;
    return survey;
  }

 private:
  using Key = std::pair<std::filesystem::path, std::string>;

  // A smaller file could be written twice within one tick of the clock, and is quick to hash.
  static constexpr uint64_t kSmallest = uint64_t{32} << 20U;

  std::map<Key, Survey> earlier_;
  std::map<Key, Survey> latest_;
};

}  // namespace torchd
