#include "core/version/padded.h"

#include <algorithm>
#include <vector>

#include "ATen/ops/cat.h"

#include "core/base/text.h"
#include "core/version/batching.h"

namespace torchd {
namespace {

const Pad* PadOf(const Padding& padding, const NamedValue& input) {
  const auto found = padding.inputs.find(input.name);
  return found != padding.inputs.end() && input.tensor() != nullptr ? &found->second : nullptr;
}

at::Tensor JoinPadded(const std::vector<at::Tensor>& parts, const Pad& pad) {
  std::vector<int64_t> sizes = parts[0].sizes().vec();
  sizes[0] = 0;
  for (const at::Tensor& part : parts) {
    sizes[0] += part.size(0);
    sizes[pad.dim] = std::max(sizes[pad.dim], part.size(pad.dim));
  }
  at::Tensor joined = parts[0].new_full(sizes, pad.value);
  int64_t row = 0;
  for (const at::Tensor& part : parts) {
    joined.narrow(0, row, part.size(0)).narrow(pad.dim, 0, part.size(pad.dim)).copy_(part);
    row += part.size(0);
  }
  return joined;
}

}  // namespace

Padding PaddingOf(const ModelConfig& config, const Module& module) {
  Padding padding;
  for (const auto& [name, input] : config.inputs) {
    if (input.pad) padding.inputs[name] = *input.pad;
  }
  for (const auto& [name, output] : config.outputs) {
    if (!output.trim.empty()) padding.outputs[name] = output.trim;
  }
  return padding.inputs.empty() && config.declared.inputs.empty() ? module.padding() : padding;
}

int64_t LengthOf(const Padding& padding, const Values& inputs) {
  int64_t length = 0;
  for (const NamedValue& input : inputs) {
    const Pad* const pad = PadOf(padding, input);
    if (pad == nullptr) continue;
    const int64_t own = pad->dim < input.tensor()->dim() ? input.tensor()->size(pad->dim) : 0;
    if (own == 0 || (length != 0 && own != length)) return 0;
    length = own;
  }
  return length;
}

Values JoinRows(const Padding& padding, std::span<const Values* const> requests) {
  Values joined = *requests[0];
  const bool pads = LengthOf(padding, joined) > 0;
  std::vector<at::Tensor> parts(requests.size());
  for (size_t input = 0; input < joined.size(); ++input) {
    if (joined[input].tensor() == nullptr) continue;
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = *(*requests[i])[input].tensor();
    const Pad* const pad = pads ? PadOf(padding, joined[input]) : nullptr;
    joined[input].value = pad != nullptr ? JoinPadded(parts, *pad) : at::cat(parts);
  }
  return joined;
}

std::vector<int64_t> LengthsByRow(const Padding& padding, std::span<const Values* const> requests) {
  std::vector<int64_t> lengths;
  if (!padding.is_free) return lengths;
  for (const Values* request : requests)
    lengths.insert(lengths.end(), RowsOf(*request), LengthOf(padding, *request));
  if (std::ranges::adjacent_find(lengths, std::not_equal_to()) == lengths.end()) lengths.clear();
  return lengths;
}

void Shorten(const Padding& padding, int64_t length, Values& inputs) {
  for (NamedValue& input : inputs) {
    if (const Pad* const pad = PadOf(padding, input))
      input.value = input.tensor()->narrow(pad->dim, 0, length).contiguous();
  }
}

absl::Status Trim(const Padding& padding, int64_t from, int64_t to, Values& outputs) {
  for (NamedValue& output : outputs) {
    const auto found = padding.outputs.find(output.name);
    if (found == padding.outputs.end()) continue;
    at::Tensor& tensor = *output.tensor();
    for (const int64_t dim : found->second) {
      if (dim >= tensor.dim() || tensor.size(dim) != from) {
        return FailedPrecondition("output ", Quote(output.name),
                                  " cannot be trimmed: its dimension ", dim,
                                  " is not as long as the padded inputs");
      }
      tensor = tensor.narrow(dim, 0, to);
    }
    tensor = tensor.contiguous();
  }
  return absl::OkStatus();
}

}  // namespace torchd
