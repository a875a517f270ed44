#include "core/module/weights/blueprint.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

#include "core/base/status.h"
#include "core/module/module.h"
#include "core/tensor/buffer_pool.h"
#include "core/tensor/scope.h"

namespace torchd {
namespace {

Precision PrecisionOf(size_t layer, std::span<const Precision> by_layer) {
  return by_layer.empty() ? Precision::kFp32 : by_layer[layer];
}

}  // namespace

Blueprint::Blueprint(const StateLayout& layout, Slots slots, std::vector<LayerRecipe> layers,
                     const std::vector<at::Tensor>& state, Assemble assemble)
    : slots_(std::move(slots)), layers_(std::move(layers)), assemble_(std::move(assemble)) {
  slots_.Seal();
  for (const at::Tensor& tensor : state) {
    if (!tensor.has_storage()) continue;
    if (const std::optional<size_t> group = slots_.GroupOf(tensor.storage())) {
      kept_groups_.insert(*group);
    } else {
      ShareStorage(constants_.emplace_back(tensor.storage()));  // makes it safe to share
    }
  }
  std::set<size_t> named;
  for (const LayerRecipe& recipe : layers_) {
    const std::optional<size_t> group = slots_.GroupOf(recipe.tensors()[0].storage());
    names_.push_back(group && named.insert(*group).second ? layout.groups()[*group].entries[0].name
                                                          : absl::StrCat(names_.size()));
    for (const at::Tensor& tensor : recipe.tensors())
      is_reusable_ &= tensor.dim() < 2 || slots_.GroupOf(tensor.storage()).has_value();
  }
  places_ = std::make_shared<const PackedPlaces>(FindPlaces(layout));
}

PackedPlaces Blueprint::FindPlaces(const StateLayout& layout) const {
  absl::flat_hash_map<std::string_view, LinearWeight> forms;
  for (const TensorSpec& tensor : layout.spec().tensors) forms[tensor.name] = tensor.linear;
  // The name of the linear layer's weight that `tensor` is all of; null if there is none.
  const auto name_of = [&](const at::Tensor& tensor, size_t group) -> const std::string* {
    const StateLayout::Entry& entry = layout.groups()[group].entries[0];
    const LinearWeight form = forms[entry.name];
    if (form == LinearWeight::kNone || tensor.dim() != 2) return nullptr;
    const at::Tensor as_stored = form == LinearWeight::kInputsByOutputs ? tensor.t() : tensor;
    return SameLayout(as_stored, entry.tensor) ? &entry.name : nullptr;
  };

  PackedPlaces places;
  std::set<size_t> used_otherwise = kept_groups_;
  for (size_t i = 0; i < layers_.size(); ++i) {
    int64_t first_output = 0;
    for (const at::Tensor& tensor : layers_[i].tensors()) {
      const std::optional<size_t> group = slots_.GroupOf(tensor.storage());
      if (const std::string* name = group ? name_of(tensor, *group) : nullptr) {
        places[*name].push_back({i, first_output});
      } else if (group) {
        used_otherwise.insert(*group);
      }
      if (tensor.dim() == 2) first_output += tensor.size(0);
    }
  }
  for (size_t group = 0; group < layout.groups().size(); ++group) {
    if (used_otherwise.contains(group) || slots_.IsPinned(group))
      places.erase(layout.groups()[group].entries[0].name);
  }
  return places;
}

std::string Blueprint::KeyOf(const LayerRecipe& recipe, const WeightReader& reader,
                             Precision precision) const {
  bool is_in_slots = true;
  const std::string identity = recipe.Identity([&](const c10::Storage& storage) {
    const std::optional<size_t> group = slots_.GroupOf(storage);
    is_in_slots &= group.has_value();
    return group ? reader.IdentityOf(*group) : "";
  });
  return is_in_slots ? absl::StrCat("layer ", Name(precision), " ", identity) : "";
}

bool Blueprint::IsProvenFor(const WeightReader& reader) const {
  return slots_.Suit(reader) && std::ranges::all_of(layers_, [&](const LayerRecipe& recipe) {
           return recipe.IsExact() ||
                  reader.memo().Find<PackedLayer>(KeyOf(recipe, reader)) != nullptr;
         });
}

std::vector<uint64_t> Blueprint::SizesToAdd(const WeightReader& reader,
                                            std::span<const Precision> by_layer) const {
  std::vector<uint64_t> sizes;
  sizes.reserve(kept_groups_.size() + layers_.size());
  for (const size_t group : kept_groups_) sizes.push_back(reader.BytesToLoad(group));
  for (size_t i = 0; i < layers_.size(); ++i) {
    if (reader.memo().Find<PackedLayer>(KeyOf(layers_[i], reader, PrecisionOf(i, by_layer))) !=
        nullptr)
      continue;
    for (const at::Tensor& tensor : layers_[i].tensors()) sizes.push_back(tensor.nbytes());
  }
  return sizes;
}

absl::StatusOr<std::unique_ptr<const PackedLayer>> Blueprint::Pack(const LayerRecipe& hollow,
                                                                   WeightReader& reader,
                                                                   BufferPool& recycled,
                                                                   Precision precision) const {
  std::vector<std::shared_ptr<const HeldPart>> parts;  // must outlive their clones
  LayerRecipe recipe = hollow;
  recycled.set_serves_all(true);

  for (at::Tensor* tensor : recipe.tensors()) {
    const std::optional<size_t> group = slots_.GroupOf(tensor->storage());
    if (!group) continue;
    ABSL_ASSIGN_OR_RETURN(parts.emplace_back(), reader.LoadBriefly(*group));
    *tensor = ViewLike(*tensor, ShareStorage(parts.back()->part.storage));
  }
  recipe.Join();
  recycled.set_serves_all(false);
  return recipe.Pack(precision);
}

absl::StatusOr<std::unique_ptr<PreparedModule>> Blueprint::Fill(
    WeightReader& reader, std::span<const Precision> by_layer) const {
  const NoScope no_scope;
  const c10::NoGradGuard no_grad;
  HeldWeights held{.constants = constants_, .places = places_};
  TensorCloner cloner;
  for (const size_t group : kept_groups_) {
    ABSL_ASSIGN_OR_RETURN(StateLayout::Part part, held.Hold(reader, group));
    cloner.Substitute(slots_.storages()[group], std::move(part.storage));
  }

  BufferPool recycled(kRecycledBytes);
  for (size_t i = 0; i < layers_.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(held.layers.emplace_back(),
                          FindOrPack(i, reader, recycled, PrecisionOf(i, by_layer)));
  }
  return assemble_(cloner, std::move(held));
}

bool Blueprint::is_exact() const { return std::ranges::all_of(layers_, &LayerRecipe::IsExact); }

std::vector<size_t> Blueprint::GroupsOf(size_t layer) const {
  std::vector<size_t> groups;
  for (const at::Tensor& tensor : layers_[layer].tensors()) {
    if (const std::optional<size_t> group = slots_.GroupOf(tensor.storage()))
      groups.push_back(*group);
  }
  return groups;
}

absl::StatusOr<std::shared_ptr<const PackedLayer>> Blueprint::FindOrPack(
    size_t layer, WeightReader& reader, BufferPool& recycled, Precision precision) const {
  const std::string key = KeyOf(layers_[layer], reader, precision);
  std::shared_ptr<const PackedLayer> packed = reader.memo().Find<PackedLayer>(key);
  if (packed != nullptr) return packed;
  ABSL_ASSIGN_OR_RETURN(packed, Pack(layers_[layer], reader, recycled, precision));
  if (!key.empty()) reader.memo().Note(key, packed);
  return packed;
}

void Blueprint::HandOver(const WeightReader& from, const WeightReader& to) const {
  for (const LayerRecipe& recipe : layers_)
    from.memo().Alias(KeyOf(recipe, from), KeyOf(recipe, to));
}

}  // namespace torchd
