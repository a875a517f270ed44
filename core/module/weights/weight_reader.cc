#include "core/module/weights/weight_reader.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/tensor/convert.h"

namespace torchd {
namespace {

std::string NewIdentity() {
  static std::atomic<uint64_t> count = 0;
  return absl::StrCat("#", ++count);
}

}  // namespace

WeightReader::WeightReader(const StateLayout& layout, std::vector<WeightSource> sources,
                           const KindHierarchy& kinds, Memo& memo)
    : layout_(layout), kinds_(kinds), memo_(memo) {
  absl::flat_hash_map<std::string, WeightSource*> by_name;
  for (WeightSource& source : sources) by_name[source.stored.name] = &source;
  for (const StateLayout::Group& own : layout.groups()) {
    Group group{.identity = absl::StrCat(groups_.size())};
    for (const StateLayout::Entry& entry : own.entries) {
      absl::StrAppend(&group.identity, ";");
      const auto found = by_name.find(entry.name);
      if (found == by_name.end()) continue;
      const auto& [stored, identity, loaded] =
          group.sources.emplace_back(std::move(*found->second));
      absl::StrAppend(&group.identity, identity.empty() ? NewIdentity() : identity);
      group.has_own_sizes &= stored.type == *TypeOf(entry.tensor);
      if (!loaded.defined())
        group.bytes_to_read = std::max(group.bytes_to_read, stored.data->size());
    }
    group.has_own_sizes &= own.has_data || !group.sources.empty();
    group.facts = memo_.Find<PartFacts>("facts " + group.identity);
    groups_.push_back(std::move(group));
  }
}

std::shared_ptr<const HeldPart> WeightReader::FindHeld(const Group& group) const {
  return memo_.Find<HeldPart>("part " + group.identity);
}

uint64_t WeightReader::BytesToLoad(size_t group) const {
  return FindHeld(groups_[group]) == nullptr ? groups_[group].bytes_to_read : 0;
}

uint64_t WeightReader::BytesToLoad() const {
  uint64_t bytes = 0;
  for (size_t group = 0; group < groups_.size(); ++group) bytes += BytesToLoad(group);
  return bytes;
}

absl::StatusOr<StateLayout::Part> WeightReader::Read(size_t index) {
  Group& group = groups_[index];
  Contents unread;
  for (const WeightSource& source : group.sources) {
    if (!source.loaded.defined()) unread.tensors.push_back(source.stored);
  }
  ABSL_ASSIGN_OR_RETURN(StateDict tensors, ReadFitted(std::move(unread), &kinds_));
  for (const WeightSource& source : group.sources)
    tensors.emplace(source.stored.name, source.loaded);
  ABSL_ASSIGN_OR_RETURN(StateLayout::Part part,
                        StateLayout::MakePart(layout_.groups()[index], tensors,
                                              /*may_grow=*/!layout_.spec().has_fixed_sizes));
  if (group.facts == nullptr) {
    for (auto& [name, tensor] : tensors) tensor = Dense(tensor.detach());
    group.facts = std::make_shared<const PartFacts>(FindNonFinite(tensors));
    memo_.Note("facts " + group.identity, group.facts);
  }
  return part;
}

absl::StatusOr<std::shared_ptr<const HeldPart>> WeightReader::Load(size_t group) {
  if (std::shared_ptr<const HeldPart> held = FindHeld(groups_[group])) return held;
  ABSL_ASSIGN_OR_RETURN(StateLayout::Part part, Read(group));
  SharedBuffer buffer = Deduplicated(part.storage);
  part.storage = *buffer;
  auto held = std::make_shared<const HeldPart>(std::move(buffer), std::move(part));
  memo_.Note("part " + groups_[group].identity, held);
  // If an equal buffer took the place of the loaded values, this frees them.
  for (WeightSource& source : groups_[group].sources) source.loaded.reset();
  return held;
}

absl::StatusOr<std::shared_ptr<const HeldPart>> WeightReader::LoadBriefly(size_t group) {
  if (std::shared_ptr<const HeldPart> held = FindHeld(groups_[group])) return held;
  ABSL_ASSIGN_OR_RETURN(StateLayout::Part part, Read(group));
  return std::make_shared<const HeldPart>(nullptr, std::move(part));
}

absl::StatusOr<std::vector<std::shared_ptr<const PartFacts>>> WeightReader::Finish() {
  std::vector<std::shared_ptr<const PartFacts>> facts;
  for (size_t i = 0; i < groups_.size(); ++i) {
    if (groups_[i].facts == nullptr) {
      ABSL_RETURN_IF_ERROR(Read(i).status());
    }
    facts.push_back(groups_[i].facts);
  }
  return facts;
}

void WeightReader::HandOver(const WeightReader& other) const {
  for (size_t i = 0; i < groups_.size(); ++i) {
    for (const char* kind : {"facts ", "part "})
      memo_.Alias(kind + groups_[i].identity, kind + other.groups_[i].identity);
  }
}

}  // namespace torchd
