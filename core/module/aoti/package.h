// An AOTInductor package, unpacked. Internal to core/module/aoti.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "c10/core/Device.h"

#include "core/base/status.h"
#include "core/format/byte_source.h"

namespace torchd {

// The package's files stay in a temporary folder until this object is destroyed.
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

  // The C++ source of the kernels; empty if there are none.
  std::string ReadKernelSource() const;

  // What torchd.export recorded under kGuardsKey, if it made the package.
  const std::optional<std::string>& guards() const { return guards_; }

 private:
  explicit Package(std::filesystem::path library) : library_(std::move(library)) {}

  const std::filesystem::path library_;
  std::optional<std::string> guards_;
};

}  // namespace torchd
