// A layer that is yet to be packed. Its tensors may be hollow.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"

#include "core/kernels/layer.h"

namespace torchd {

struct LayerRecipe {
  // Linear layers that take the same input, and whose outputs are concatenated. All or none
  // have a bias.
  using Linear = std::vector<LinearLayer>;

  // The tensors that are defined.
  std::vector<at::Tensor*> tensors();
  std::vector<at::Tensor> tensors() const;

  bool CanPack() const;

  bool GainsFromLowPrecision() const;

  // Whether in F32 the packed layer does the same sums as the plain one, only in another order. If
  // not, its error depends on the weights' values.
  bool IsExact() const;

  // Equal for recipes that give the same layer, if `name` is equal for storages with equal values.
  std::string Identity(absl::FunctionRef<std::string(const c10::Storage&)> name) const;

  // Makes a linear layer's parts into one part, which Pack requires. Both may throw.
  void Join();
  std::unique_ptr<const PackedLayer> Pack(Precision precision) const;

  std::variant<Linear, ConvolutionLayer> layer;
  Epilogue epilogue;
};

}  // namespace torchd
