// Lets LibTorch's archive reader read a ByteSource.
#pragma once

#include <algorithm>

#include "caffe2/serialize/read_adapter_interface.h"

#include "core/format/byte_source.h"

namespace torchd {

// REQUIRES: `source` outlives it.
class ReadAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit ReadAdapter(const ByteSource& source) : source_(source) {}

  size_t size() const override { return source_.size(); }

  size_t read(uint64_t offset, void* buffer, size_t count, const char* /*what*/) const override {
    count = std::min<uint64_t>(count, size() - std::min<uint64_t>(offset, size()));
    return source_.ReadAt(offset, {static_cast<char*>(buffer), count}).ok() ? count : 0;
  }

 private:
  const ByteSource& source_;
};

}  // namespace torchd
