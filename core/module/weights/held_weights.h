// The memory behind a prepared module, which other versions may hold too.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "core/kernels/layer.h"
#include "core/module/weights/weight_reader.h"

namespace torchd {

// The place of a linear layer's weight in a packed layer, which may have others beside it.
struct PackedPlace {
  size_t layer = 0;  // an index into HeldWeights::layers
  int64_t first_output = 0;
};

// By the weight's name. Lists a weight only if these places are all of its uses.
using PackedPlaces = std::map<std::string, std::vector<PackedPlace>>;

struct HeldWeights {
  // Loads a group, keeps it, and returns a copy-on-write clone of it. May throw.
  absl::StatusOr<StateLayout::Part> Hold(WeightReader& reader, size_t group);
  // Does that for every group, and makes `cloner` give them to clones of the layout's prototype.
  absl::Status HoldAll(WeightReader& reader, TensorCloner& cloner);

  void AddTo(Footprint& footprint) const;

  std::vector<std::shared_ptr<const HeldPart>> parts;
  std::vector<c10::Storage> constants;  // what an optimised form has besides parts and layers
  std::vector<std::shared_ptr<const PackedLayer>> layers;
  std::shared_ptr<const PackedPlaces> places;  // null if nothing is packed
};

}  // namespace torchd
