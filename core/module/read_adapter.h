// Lets LibTorch's archive reader read a ByteSource.
#pragma once

#include <algorithm>
#include <memory>

#include "caffe2/serialize/inline_container.h"
#include "caffe2/serialize/read_adapter_interface.h"

#include "core/base/status.h"
#include "core/checkpoint/zip_archive.h"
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

// Refuses a decompression bomb before LibTorch unpacks the whole archive. May throw.
inline absl::Status CheckExpansion(const ByteSource& file) {
  if (const auto archive = ZipArchive::Open(SharedBytes(SharedBytes(), &file)); archive.ok())
    return (*archive)->UnpackedSize().status();
  // LibTorch names the archive's folder after the file, and libzip refuses one that is not UTF-8.
  caffe2::serialize::PyTorchStreamReader reader(std::make_shared<ReadAdapter>(file));
  Expansion expansion(file.size());
  for (const std::string& name : reader.getAllRecords())
    ABSL_RETURN_IF_ERROR(expansion.Add(reader.getRecordSize(name)));
  return absl::OkStatus();
}

}  // namespace torchd
