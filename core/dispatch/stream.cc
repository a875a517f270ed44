#include "core/dispatch/stream.h"

#include <algorithm>
#include <utility>

#include "core/dispatch/live_version.h"

namespace torchd {

Stream::~Stream() {
  replica_.reset();
  if (live_ == nullptr) return;
  live_->stream_bytes -= bytes_;
  --live_->open_streams;
  --live_->traffic->open_streams;
}

void Stream::Grow(int64_t bytes, const Values& inputs, const Values& outputs) {
  for (const NamedValue& input : inputs) {
    const at::Tensor* tensor = input.tensor();
    const bool was_kept =
        tensor != nullptr && (tensor->use_count() > 1 || tensor->storage().use_count() > 1);
    if (was_kept) bytes += static_cast<int64_t>(tensor->nbytes());
  }
  for (const NamedValue& output : outputs) {
    if (output.tensor() != nullptr) bytes -= static_cast<int64_t>(output.tensor()->nbytes());
  }
  bytes = std::max(bytes, -bytes_);
  bytes_ += bytes;
  live_->stream_bytes += bytes;
}

absl::Status Stream::Open(std::shared_ptr<LiveVersion> version, const std::string& label) {
  std::atomic<int64_t>& open = version->traffic->open_streams;
  const int64_t limit = version->version.config->max_streams;
  for (int64_t count = open; count < limit;) {
    if (!open.compare_exchange_weak(count, count + 1)) continue;
    live_ = std::move(version);
    ++live_->open_streams;
    label_ = label;
    return absl::OkStatus();
  }
  return ResourceExhausted("too many streams are open (max_streams is ", limit,
                           "); try again later");
}

}  // namespace torchd
