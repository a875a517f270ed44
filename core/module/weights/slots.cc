#include "core/module/weights/slots.h"

#include <utility>

#include "core/base/status.h"

namespace torchd {

absl::StatusOr<Slots> Slots::Create(WeightReader& reader, const std::set<size_t>& pinned,
                                    TensorCloner& cloner) {
  Slots slots;
  for (const StateLayout::Group& group : reader.layout().groups()) {
    const size_t index = slots.storages_.size();
    StateLayout::Part part;
    if (pinned.contains(index) || !reader.HasOwnSizes(index)) {
      ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const HeldPart> held, reader.Load(index));
      part = held->part;
      part.storage = ShareStorage(part.storage);
      slots.pinned_[index] = reader.IdentityOf(index);
    } else {
      part.storage = {c10::Storage::use_byte_size_t(), group.storage.nbytes(),
                      c10::DataPtr(nullptr, group.storage.device())};
      Hollow(part.storage);
    }
    slots.groups_[part.storage.unsafeGetStorageImpl()] = index;
    slots.storages_.push_back(part.storage);
    StateLayout::BindPart(group, std::move(part), cloner);
  }
  return slots;
}

std::optional<size_t> Slots::GroupOf(const c10::Storage& storage) const {
  const auto found = groups_.find(storage.unsafeGetStorageImpl());
  return found != groups_.end() ? std::optional(found->second) : std::nullopt;
}

void Slots::Seal() const {
  for (const auto& [group, identity] : pinned_) Hollow(storages_[group]);
}

bool Slots::Suit(const WeightReader& reader) const {
  for (size_t group = 0; group < storages_.size(); ++group) {
    const auto pin = pinned_.find(group);
    if (pin != pinned_.end() ? pin->second != reader.IdentityOf(group) : !reader.HasOwnSizes(group))
      return false;
  }
  return true;
}

}  // namespace torchd
