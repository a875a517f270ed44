// The file that torch.export.save writes. Internal to core/module/program.
#pragma once

#include <memory>
#include <string>

#include "c10/core/Device.h"

#include "core/checkpoint/checkpoint.h"
#include "core/checkpoint/zip_archive.h"
#include "core/module/program/schema.h"

namespace torchd {

// Its methods may throw. REQUIRES: the file outlives it.
class ProgramArchive {
 public:
  // Refuses a file that is no exported program, or that an unknown release of PyTorch wrote.
  static absl::StatusOr<ProgramArchive> Open(const ByteSource& file);

  // models/model.json
  const schema::Json& program() const { return program_; }

  // The state dict, and the constants and non-persistent buffers. Tied names share a storage.
  absl::StatusOr<StateDict> ReadTensors(c10::Device device) const;

  // The example's tensors, named like "0.1" for the second argument and "1.mask" for a keyword.
  // Empty if the example was left out or cannot be read.
  Contents ReadExample() const;

  // The bytes of this file with new values for some of its weights.
  absl::StatusOr<std::string> WithWeights(const StateDict& weights) const;

 private:
  using Storages = std::map<std::string, c10::Storage>;  // by the archive's name for them

  ProgramArchive(const ByteSource& file, std::shared_ptr<ZipArchive> zip)
      : file_(&file), zip_(std::move(zip)) {}

  absl::StatusOr<schema::Json> ReadJson(const std::string& name) const;
  absl::StatusOr<StateDict> ReadFolder(const std::string& folder, Storages& storages) const;

  const ByteSource* file_;
  std::shared_ptr<ZipArchive> zip_;
  schema::Json program_;
};

}  // namespace torchd
