// LSTMs and GRUs on packed layers.
#pragma once

#include <span>
#include <vector>

#include "ATen/core/Tensor.h"

#include "core/kernels/layer.h"

namespace torchd {

struct Recurrence {
  // For each layer, for each direction: the layer on its input, and then that on its hidden state.
  std::span<const PackedLayer* const> layers;
  int64_t directions = 1;
  int64_t width = 0;  // of the hidden state
};

// Each gives the output and then the last state, as at::lstm or at::gru does, and throws for an
// input that does not fit. `state` is an LSTM's two tensors, or a GRU's one. REQUIRES: the layers
// have the sizes that belong to `width` and to that kind of cell.
std::vector<at::Tensor> RunRecurrence(const Recurrence& recurrence, const at::Tensor& input,
                                      at::TensorList state, bool is_batch_first);
// For a PackedSequence.
std::vector<at::Tensor> RunRecurrence(const Recurrence& recurrence, const at::Tensor& data,
                                      const at::Tensor& batch_sizes, at::TensorList state);

}  // namespace torchd
