// Reads a version's weights one storage at a time, and skips those that are in memory already.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/base/memo.h"
#include "core/checkpoint/weights.h"
#include "core/module/state_layout.h"
#include "core/tensor/shared_buffers.h"

namespace torchd {

// A tensor with the module's name and dtype, which has not been read.
struct WeightSource {
  StoredTensor stored;
  std::string identity;  // equal only for equal values; empty if the tensor is like no other
  at::Tensor loaded;     // the values, if they are at hand
};

// The values of one of a StateLayout's groups.
struct HeldPart {
  SharedBuffer buffer;  // the part's storage; may be null if the part came from LoadBriefly
  StateLayout::Part part;
};

// What has been found out about a group's values. A version keeps it for the next version.
struct PartFacts {
  NonFiniteTensors non_finite;
};

// A group is named by its index in the layout. Not thread-safe. Methods may throw.
class WeightReader {
 public:
  // `sources` may omit a buffer (the module's own value is used), an optional tensor, or a tensor
  // that a tied one fills. Unless the module has fixed sizes, a first dimension may be larger.
  // REQUIRES: `memo` is used with no other layout or kinds. The references outlive this.
  WeightReader(const StateLayout& layout, std::vector<WeightSource> sources,
               const KindHierarchy& kinds, Memo& memo);

  const StateLayout& layout() const { return layout_; }
  Memo& memo() const { return memo_; }

  // Equal for the same group with the same values.
  const std::string& IdentityOf(size_t group) const { return groups_[group].identity; }
  // False if the group's tensors have grown or are left out.
  bool HasOwnSizes(size_t group) const { return groups_[group].has_own_sizes; }

  // The memory that Load would take, for one group or for all of them.
  uint64_t BytesToLoad(size_t group) const;
  uint64_t BytesToLoad() const;

  // For values that the version keeps as they are.
  absl::StatusOr<std::shared_ptr<const HeldPart>> Load(size_t group);
  // For values that are only read, to make something else.
  absl::StatusOr<std::shared_ptr<const HeldPart>> LoadBriefly(size_t group);

  // The facts about every group. Reads, and so checks, the groups that no version has had.
  absl::StatusOr<std::vector<std::shared_ptr<const PartFacts>>> Finish();

  // Lets readers with the identities of `other` find what this reader has read.
  // REQUIRES: `other` has the same layout, memo and values.
  void HandOver(const WeightReader& other) const;

 private:
  struct Group {
    std::vector<WeightSource> sources;
    std::string identity;
    bool has_own_sizes = true;
    uint64_t bytes_to_read = 0;
    std::shared_ptr<const PartFacts> facts;
  };

  std::shared_ptr<const HeldPart> FindHeld(const Group& group) const;
  absl::StatusOr<StateLayout::Part> Read(size_t index);

  const StateLayout& layout_;
  const KindHierarchy& kinds_;
  Memo& memo_;
  std::vector<Group> groups_;
};

}  // namespace torchd
