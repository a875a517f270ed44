// An AOTInductor package, unpacked. Internal to core/module/aoti.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "c10/core/Device.h"

#include "core/format/byte_source.h"

namespace torchd {

// Its files are in a temporary folder for as long as it exists.
class Package {
 public:
  // Fails unless `file` holds one compiled model that this machine's `device` can run. May throw.
  static absl::StatusOr<std::unique_ptr<Package>> Unpack(const ByteSource& file,
                                                         c10::Device device);
  Package(const Package&) = delete;
  Package& operator=(const Package&) = delete;
  ~Package();

  const std::filesystem::path& library() const { return library_; }

  // The C++ that the library's entry point was compiled from.
  absl::StatusOr<std::string> ReadWrapperSource() const;

 private:
  explicit Package(std::filesystem::path library) : library_(std::move(library)) {}

  const std::filesystem::path library_;
};

}  // namespace torchd
