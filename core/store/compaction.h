// Works out which stored bytes are in use, and frees the rest.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/status.h"
#include "core/store/records.h"
#include "core/store/store.h"

namespace torchd {

// A set of bytes of the blobs that records name.
class DiskUsage {
 public:
  // Each of these returns how many of the bytes were not in the set yet.
  uint64_t Add(const std::string& blob, uint64_t offset, uint64_t size);
  uint64_t Add(const VersionRecord& record);
  uint64_t Add(const DiskUsage& other);

  // Where the set's bytes are now. Every blob is listed, moved or not.
  Moves Locate(const Moves& moves) const;

 private:
  std::map<std::string, std::map<uint64_t, uint64_t>> ends_;  // by blob and start; none adjoin
};

// Copies what is still in use of some blobs into a new blob, so that they can be removed.
class Compaction {
 public:
  // Chooses the blobs that are mostly dead, and the smallest ones if there are very many. `used`
  // are the bytes of all versions, and `whole` are blobs that must stay as they are. Blocks.
  static absl::StatusOr<Compaction> Copy(Store& store, std::string_view model, const Moves& moves,
                                         const DiskUsage& used, const std::set<std::string>& whole);

  // Null if no blob was chosen.
  const std::shared_ptr<StagedBlob>& blob() const { return blob_; }

  // The manifest's next moves. The arguments may be newer than those of Copy.
  Moves Apply(const Moves& moves, const DiskUsage& used) const;

 private:
  std::shared_ptr<StagedBlob> blob_;
  Moves copied_;  // by the chosen blob
};

}  // namespace torchd
