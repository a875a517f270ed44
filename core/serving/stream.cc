#include "core/serving/stream.h"

#include <utility>

#include "absl/strings/str_cat.h"

#include "core/serving/version.h"

namespace torchd {

Stream::~Stream() {
  replica_.reset();
  if (version_ != nullptr) --version_->traffic->open_streams;
}

absl::Status Stream::Open(std::shared_ptr<Version> version, const std::string& label) {
  std::atomic<int64_t>& open = version->traffic->open_streams;
  const int64_t limit = version->config.max_streams;
  for (int64_t count = open; count < limit;) {
    if (!open.compare_exchange_weak(count, count + 1)) continue;
    version_ = std::move(version);
    label_ = label;
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(
      absl::StrCat("too many streams are open (max_streams is ", limit, "); try again later"));
}

}  // namespace torchd
