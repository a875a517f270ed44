#include "core/kernels/recurrent.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/kernels/cpu.h"
#include "core/kernels/tensors.h"
#include "core/tensor/run_guard.h"

namespace torchd {
namespace {

// `data` has a row for each sequence that is still going at each step. The sequences are sorted by
// length, longest first, so those are the first `counts[step]`.
std::vector<at::Tensor> RunSteps(const Recurrence& recurrence, at::Tensor data,
                                 std::span<const int64_t> counts, at::TensorList state) {
  const auto& [layers, directions, width] = recurrence;
  const int64_t passes = std::ssize(layers) / 2;
  const int64_t steps = std::ssize(counts);
  TORCH_CHECK(steps > 0, "Expected sequence length to be larger than 0 in RNN");
  std::vector<at::Tensor> results(1);
  for (const at::Tensor& part : state) {
    const std::array sizes = {passes, counts[0], width};
    TORCH_CHECK(IsDenseFloat(part) && part.sizes() == sizes,
                "Expected a Float hidden state of size ", at::IntArrayRef(sizes), ", got ",
                part.scalar_type(), " ", part.sizes());
    results.push_back(part.clone(at::MemoryFormat::Contiguous));
  }
  std::vector<int64_t> starts(steps);
  std::exclusive_scan(counts.begin(), counts.end(), starts.begin(), int64_t{0});
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t direction = pass % directions;
    if (direction == 0) results[0] = NewTensor({data.size(0), directions * width});
    const at::Tensor gates = layers[2 * pass]->Run(data, {});
    const simd::Rows<const float> from_input{FloatsOf(gates), gates.size(1)};
    const simd::Rows<float> output{results[0].mutable_data_ptr<float>(), directions * width};
    at::Tensor hidden = results[1][pass];
    auto* const hidden_values = hidden.mutable_data_ptr<float>();
    float* const memory = state.size() == 2 ? results[2][pass].mutable_data_ptr<float>() : nullptr;
    for (int64_t i = 0; i < steps; ++i) {
      RunGuard::Poll();
      const int64_t step = direction == 0 ? i : steps - 1 - i;
      if (hidden.size(0) != counts[step]) hidden = results[1][pass].narrow(0, 0, counts[step]);
      const at::Tensor from_hidden = layers[(2 * pass) + 1]->Run(hidden, {});
      for (int64_t row = 0; row < counts[step]; ++row) {
        const simd::Cell cell{from_input[starts[step] + row],
                              FloatsOf(from_hidden) + (row * from_input.stride),
                              hidden_values + (row * width),
                              memory != nullptr ? memory + (row * width) : nullptr, width};
        Simd().step(cell);
        std::copy_n(cell.hidden, width, output[starts[step] + row] + (direction * width));
      }
    }
    if (direction == directions - 1) data = results[0];
  }
  return results;
}

}  // namespace

std::vector<at::Tensor> RunRecurrence(const Recurrence& recurrence, const at::Tensor& input,
                                      at::TensorList state, bool is_batch_first) {
  TORCH_CHECK(input.dim() == 3, "a recurrent layer got the shape ", input.sizes(),
              "; expected 3 dimensions");
  const at::Tensor by_step = is_batch_first ? input.transpose(0, 1) : input;
  const std::vector<int64_t> counts(by_step.size(0), by_step.size(1));
  std::vector<at::Tensor> results = RunSteps(recurrence, by_step.flatten(0, 1), counts, state);
  results[0] = results[0].unflatten(0, by_step.sizes().slice(0, 2));
  if (is_batch_first) results[0] = results[0].transpose(0, 1);
  return results;
}

std::vector<at::Tensor> RunRecurrence(const Recurrence& recurrence, const at::Tensor& data,
                                      const at::Tensor& batch_sizes, at::TensorList state) {
  const at::Tensor dense = batch_sizes.contiguous();
  const std::span counts(dense.const_data_ptr<int64_t>(), dense.numel());
  TORCH_CHECK(data.dim() == 2 && dense.dim() == 1 && !counts.empty() &&
                  std::ranges::is_sorted(counts, std::greater()) && counts.back() >= 0 &&
                  counts[0] <= data.size(0) &&
                  std::reduce(counts.begin(), counts.end()) == data.size(0),
              "the batch sizes of a packed sequence do not match its data of shape ", data.sizes());
  return RunSteps(recurrence, data, counts, state);
}

}  // namespace torchd
