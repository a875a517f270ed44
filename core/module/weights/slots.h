// Stand-ins for a module's weights, on which its code can be optimised once for all its versions.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"

#include "core/module/weights/weight_reader.h"

namespace torchd {

// A storage for each group of a StateLayout. Most are hollow (see Hollow), so that nothing which is
// made from them can depend on one version's values. A pinned slot has its values until Seal.
class Slots {
 public:
  // Makes `cloner` put clones of the layout's prototype on the slots. Besides `pinned`, pins the
  // groups that lack the module's own sizes. May throw.
  static absl::StatusOr<Slots> Create(WeightReader& reader, const std::set<size_t>& pinned,
                                      TensorCloner& cloner);

  const std::vector<c10::Storage>& storages() const { return storages_; }
  std::optional<size_t> GroupOf(const c10::Storage& storage) const;

  bool IsPinned(size_t group) const { return pinned_.contains(group); }

  // Makes the pinned slots hollow too.
  void Seal() const;

  // Whether what was made from the slots is right for these weights.
  bool Suit(const WeightReader& reader) const;

 private:
  std::vector<c10::Storage> storages_;
  absl::flat_hash_map<const c10::StorageImpl*, size_t> groups_;
  std::map<size_t, std::string> pinned_;  // the groups' identities
};

}  // namespace torchd
