// Encodes a file as new bytes and ranges of the server's stored files. Internal to client/cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"

#include "core/base/status.h"
#include "core/format/byte_source.h"
#include "torchd/v1/admin.pb.h"

namespace torchd::client {

class Delta {
 public:
  struct Sink {
    absl::FunctionRef<absl::Status(std::string)> data;
    absl::FunctionRef<absl::Status(const v1::StoredRange&)> range;
  };

  // With no stored files, everything is bytes.
  explicit Delta(v1::ListChunksResponse stored);
  Delta(const Delta&) = delete;
  Delta& operator=(const Delta&) = delete;

  // Returns the file's SHA-256.
  absl::StatusOr<std::string> Encode(const ByteSource& file, const Sink& sink) const;

 private:
  struct Chunk {
    std::string_view key;
    int file = 0;
    int64_t offset = 0;
  };

  const v1::ListChunksResponse stored_;
  std::vector<Chunk> chunks_;  // of each file in turn
  absl::flat_hash_map<std::string_view, size_t> by_key_;
  absl::flat_hash_set<std::string_view> key_starts_;
};

}  // namespace torchd::client
