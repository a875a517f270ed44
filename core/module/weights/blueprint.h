// An optimised form of a module, without its weights.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/module/weights/held_weights.h"
#include "core/module/weights/layer_recipe.h"
#include "core/module/weights/slots.h"

namespace torchd {

class BufferPool;
class PreparedModule;

// Immutable and thread-safe. Methods may throw.
// REQUIRES: the module outlives it.
class Blueprint {
 public:
  // The memory that one layer's plain weights leave for the next layer's.
  static constexpr size_t kRecycledBytes = size_t{256} << 20U;

  // Clones the form's state with `cloner`, which turns slots into weights.
  using Assemble = std::function<std::unique_ptr<PreparedModule>(TensorCloner&, HeldWeights)>;

  // `state` is every tensor that `assemble` clones.
  Blueprint(const StateLayout& layout, Slots slots, std::vector<LayerRecipe> layers,
            const std::vector<at::Tensor>& state, Assemble assemble);

  // False if a layer's weight was worked out from other tensors, as with weight norm. The blueprint
  // then holds that weight, so it is not worth keeping.
  bool is_reusable() const { return is_reusable_; }

  bool Suits(const WeightReader& reader) const { return slots_.Suit(reader); }

  // Whether Fill would give a form in F32 that is as right as those which it gave before: the
  // weights suit the slots, and each layer is packed already or is exact.
  bool IsProvenFor(const WeightReader& reader) const;

  // The sizes of the tensors that Fill would read, which estimate the memory that it would take.
  std::vector<uint64_t> SizesToAdd(const WeightReader& reader,
                                   std::span<const Precision> by_layer) const;

  // Reads and packs one layer at a time, and only the layers that no other version holds. If
  // `by_layer` is empty, all are in F32.
  // REQUIRES: the blueprint Suits these weights.
  absl::StatusOr<std::unique_ptr<PreparedModule>> Fill(
      WeightReader& reader, std::span<const Precision> by_layer = {}) const;

  size_t layer_count() const { return layers_.size(); }
  bool GainsFromLowPrecision(size_t layer) const { return layers_[layer].GainsFromLowPrecision(); }
  // The name of the layer's weight, or the layer's number if that has no name or is an earlier
  // layer's.
  const std::string& NameOf(size_t layer) const { return names_[layer]; }

  // The rest lets a caller do the work of Fill in advance, in any order.

  // Whether each layer is exact, so that it needs no check with new weights.
  bool is_exact() const;
  const std::set<size_t>& kept_groups() const { return kept_groups_; }
  std::vector<size_t> GroupsOf(size_t layer) const;
  // Fill finds the result for as long as something holds it. `recycled` is the thread's pool.
  absl::StatusOr<std::shared_ptr<const PackedLayer>> FindOrPack(
      size_t layer, WeightReader& reader, BufferPool& recycled,
      Precision precision = Precision::kFp32) const;
  // As WeightReader::HandOver, for the layers that were packed from `from`.
  void HandOver(const WeightReader& from, const WeightReader& to) const;

 private:
  PackedPlaces FindPlaces(const StateLayout& layout) const;
  // The layer's key in the memo; empty if the layer has a tensor that is in no slot.
  std::string KeyOf(const LayerRecipe& recipe, const WeightReader& reader,
                    Precision precision = Precision::kFp32) const;
  absl::StatusOr<std::unique_ptr<const PackedLayer>> Pack(const LayerRecipe& hollow,
                                                          WeightReader& reader,
                                                          BufferPool& recycled,
                                                          Precision precision) const;

  const Slots slots_;
  const std::vector<LayerRecipe> layers_;
  const Assemble assemble_;
  std::vector<std::string> names_;
  std::set<size_t> kept_groups_;  // those that the state refers to
  std::vector<c10::Storage> constants_;
  std::shared_ptr<const PackedPlaces> places_;
  bool is_reusable_ = true;
};

}  // namespace torchd
