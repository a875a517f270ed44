// Keeps equal buffers of weights in memory once.
#pragma once

#include <c10/core/Storage.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"

namespace torchd {

// Nothing may write to the storage. Any thread may pass it to ShareStorage.
using SharedBuffer = std::shared_ptr<const c10::Storage>;

// While this object lives, its thread's new buffers join these groups. Only buffers that have a
// group in common are shared, because the memory that is saved shows that they are equal.
// REQUIRES: the thread has no other.
class SharingGroups {
 public:
  explicit SharingGroups(std::vector<std::string> names);
  SharingGroups(const SharingGroups&) = delete;
  SharingGroups& operator=(const SharingGroups&) = delete;
  ~SharingGroups();

  struct Member {
    uint64_t checksum;
    std::weak_ptr<const c10::Storage> buffer;
  };
  // The buffers that have joined through this object.
  const std::vector<Member>& members() const { return members_; }

  // Adds the members of other groups. If these groups already have a copy of any, adds none and
  // returns false.
  bool Admit(std::span<const Member> others);

 private:
  friend SharedBuffer Deduplicated(c10::Storage storage);
  void Add(uint64_t checksum, const SharedBuffer& buffer);

  const std::vector<std::string> names_;
  std::vector<Member> members_;
};

// A live buffer of the thread's groups that has the same bytes as `storage`, or else `storage`
// itself. Thread-safe. May throw. REQUIRES: no other thread uses `storage`.
SharedBuffer Deduplicated(c10::Storage storage);

// Adds up buffers, and counts a shared buffer once.
class Footprint {
 public:
  void Add(const c10::Storage& storage) {
    if (addresses_.insert(storage.data()).second) bytes_ += storage.nbytes();
  }
  size_t bytes() const { return bytes_; }

 private:
  absl::flat_hash_set<const void*> addresses_;
  size_t bytes_ = 0;
};

}  // namespace torchd
