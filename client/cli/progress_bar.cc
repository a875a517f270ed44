#include "client/cli/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string>

#include "absl/strings/str_format.h"

#include "core/base/text.h"

namespace torchd::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\x1b[K";
constexpr uint64_t kWidth = 24;

}  // namespace

ProgressBar::~ProgressBar() {
  if (drawn_ != absl::InfinitePast()) std::cerr << kEraseLine;
}

void ProgressBar::Update(uint64_t done, uint64_t total) {
  const absl::Time now = absl::Now();
  if (isatty(STDERR_FILENO) == 0 || (done < total && now - drawn_ < absl::Milliseconds(100)))
    return;
  drawn_ = now;
  total = std::max({total, done, uint64_t{1}});
  const double rate =
      static_cast<double>(done) / std::max(absl::ToDoubleSeconds(now - start_), 1e-3);
  std::cerr << kEraseLine
            << absl::StrFormat("[%-*s] %3d%%  %s of %s  %s/s", kWidth,
                               std::string(kWidth * done / total, '='), 100 * done / total,
                               HumanBytes(done), HumanBytes(total),
                               HumanBytes(static_cast<uint64_t>(rate)));
}

}  // namespace torchd::cli
