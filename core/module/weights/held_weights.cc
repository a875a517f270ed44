#include "core/module/weights/held_weights.h"

#include <utility>

#include "core/base/status.h"

namespace torchd {

absl::StatusOr<StateLayout::Part> HeldWeights::Hold(WeightReader& reader, size_t group) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const HeldPart> held, reader.Load(group));
  StateLayout::Part part = parts.emplace_back(std::move(held))->part;
  part.storage = ShareStorage(part.storage);
  return part;
}

absl::Status HeldWeights::HoldAll(WeightReader& reader, TensorCloner& cloner) {
  const std::vector<StateLayout::Group>& groups = reader.layout().groups();
  for (size_t i = 0; i < groups.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(StateLayout::Part part, Hold(reader, i));
    StateLayout::BindPart(groups[i], std::move(part), cloner);
  }
  return absl::OkStatus();
}

void HeldWeights::AddTo(Footprint& footprint) const {
  for (const std::shared_ptr<const HeldPart>& held : parts) footprint.Add(*held->buffer);
  for (const c10::Storage& constant : constants) footprint.Add(constant);
  for (const std::shared_ptr<const PackedLayer>& layer : layers) layer->AddTo(footprint);
}

}  // namespace torchd
