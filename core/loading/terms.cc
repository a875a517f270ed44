#include "core/loading/terms.h"

#include <utility>

#include "core/base/status.h"
#include "core/checkpoint/checkpoint.h"

namespace torchd {

std::function<bool(const LowRankUpdate&)> FitsBeside(const PreparedModule& prepared) {
  return [places = prepared.weights().places.get()](const LowRankUpdate& update) {
    return places != nullptr && places->contains(update.weight);
  };
}

absl::StatusOr<LowRankTerms> ReadTerms(std::span<const LowRankUpdate> updates,
                                       const Version& version) {
  Contents factors;
  uint64_t bytes = 0;
  for (const LowRankUpdate& update : updates) {
    for (const StoredTensor& factor : {update.down, update.up}) {
      StoredTensor& wide = factors.tensors.emplace_back(Converted(factor, DType::kF32));
      wide.requires_grad = false;
      bytes += wide.data->size();
    }
  }
  LowRankTerms terms;
  if (updates.empty()) return terms;
  ABSL_ASSIGN_OR_RETURN(const MemoryBudget::Reservation room, version.budget->Reserve(bytes));
  ABSL_ASSIGN_OR_RETURN(const NamedTensors tensors, ReadTensors(factors, nullptr));

  const HeldWeights& held = version.prepared->weights();
  for (size_t i = 0; i < updates.size(); ++i) {
    for (const PackedPlace& place : held.places->at(updates[i].weight)) {
      terms[held.layers[place.layer].get()].push_back(
          {tensors[2 * i].second, tensors[(2 * i) + 1].second, static_cast<float>(updates[i].scale),
           place.first_output});
    }
  }
  return terms;
}

LowRankTerms MovedTerms(LowRankTerms terms, const PreparedModule& from, const PreparedModule& to) {
  LowRankTerms moved;
  for (size_t i = 0; !terms.empty(); ++i) {
    if (auto found = terms.extract(from.weights().layers.at(i).get()))
      moved[to.weights().layers.at(i).get()] = std::move(found.mapped());
  }
  return moved;
}

}  // namespace torchd
