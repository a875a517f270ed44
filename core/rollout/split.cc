#include "core/rollout/split.h"

#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "core/format/sha256.h"

namespace torchd {
namespace {

// Whether `point`, of 2^64, lies in the first `percent`.
bool IsWithin(uint64_t point, double percent) {
  return static_cast<double>(point >> 11U) * 0x1p-53 < percent / 100;
}

}  // namespace

bool EvenSplit::Takes(double percent) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  return IsWithin((count_.fetch_add(1, std::memory_order_relaxed) + 1) * kGoldenRatio, percent);
}

bool TakesKey(std::string_view key, int64_t salt, double percent) {
  uint64_t point = 0;
  const std::string digest = Sha256Of(absl::StrCat(salt, ":", key));
  return absl::SimpleHexAtoi(digest.substr(0, 16), &point) && IsWithin(point, percent);
}

}  // namespace torchd
