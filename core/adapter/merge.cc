#include "core/adapter/merge.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "core/base/status.h"
#include "core/base/text.h"
#include "core/checkpoint/checkpoint.h"
#include "core/format/derived_source.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

// A merged weight is worked out in blocks of about this many elements, as it is read.
constexpr int64_t kMergedBlock = int64_t{1} << 20U;

// The first rows of each weight are enough to tell whether an adapter has been merged.
constexpr int64_t kComparedRows = 16;
// The squared relative error of an update that was worked out in half precision.
constexpr double kProductError = 1e-4;

// Rows of a matrix, in F64, so that the sum is rounded only once.
absl::StatusOr<at::Tensor> ReadRows(const StoredTensor& matrix, int64_t first, int64_t count) {
  const int64_t width = matrix.type.shape[1];
  ABSL_ASSIGN_OR_RETURN(const at::Tensor values, ReadElements(matrix.type.dtype, *matrix.data,
                                                              first * width, count * width));
  return values.view({count, width}).to(at::kDouble);
}

// What `update` adds to these rows of its weight.
absl::StatusOr<at::Tensor> AddedRows(const LowRankUpdate& update, int64_t first, int64_t count) {
  ABSL_ASSIGN_OR_RETURN(const at::Tensor down, ReadRows(update.down, 0, update.down.type.shape[0]));
  ABSL_ASSIGN_OR_RETURN(const at::Tensor up, ReadRows(update.up, 0, update.up.type.shape[0]));
  const at::Tensor left = (update.is_transposed ? down.t() : up).narrow(0, first, count);
  return left.mm(update.is_transposed ? up.t() : down).mul_(update.scale);
}

absl::StatusOr<std::string> MergedRows(const StoredTensor& weight, const LowRankUpdate& update,
                                       int64_t first, int64_t count) {
  ABSL_ASSIGN_OR_RETURN(const at::Tensor rows, ReadRows(weight, first, count));
  ABSL_ASSIGN_OR_RETURN(at::Tensor merged, AddedRows(update, first, count));
  return std::string(BytesOf(Dense(merged.add_(rows).to(ToScalarType(weight.type.dtype)))));
}

// The precision that `values` were saved in, whatever dtype they have now.
double EpsilonOf(const at::Tensor& values) {
  if (values.to(at::kBFloat16).to(at::kDouble).equal(values)) return 0x1p-8;
  return values.to(at::kHalf).to(at::kDouble).equal(values) ? 0x1p-11 : 0x1p-24;
}

// The weight that `update` changes; null if `fitted` has none of the right shape.
auto* FindWeight(const LowRankUpdate& update, auto& fitted) {
  const auto weight = std::ranges::find(fitted.tensors, update.weight, &StoredTensor::name);
  Shape shape = {update.up.type.shape[0], update.down.type.shape[1]};
  if (update.is_transposed) std::ranges::reverse(shape);
  return weight != fitted.tensors.end() && weight->type.shape == shape ? &*weight : nullptr;
}

SharedBytes MergedBytes(const StoredTensor& weight, const LowRankUpdate& update) {
  const int64_t rows = weight.type.shape[0];
  const int64_t step =
      std::max<int64_t>(1, kMergedBlock / std::max<int64_t>(1, weight.type.shape[1]));
  std::vector<SharedBytes> blocks;
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    blocks.push_back(Deferred(weight.data->size() / rows * count, [=] {
      return CatchErrors([&] { return MergedRows(weight, update, first, count); });
    }));
  }
  return Concatenate(std::move(blocks));
}

}  // namespace

void ReplaceTensors(std::span<const StoredTensor> replaced, Contents& fitted) {
  for (const StoredTensor& tensor : replaced) {
    const auto old = std::ranges::find(fitted.tensors, tensor.name, &StoredTensor::name);
    (old != fitted.tensors.end() ? *old : fitted.tensors.emplace_back()) = tensor;
  }
}

absl::Status MergeUpdates(std::span<const LowRankUpdate> updates, Contents& fitted) {
  for (const LowRankUpdate& update : updates) {
    StoredTensor* const weight = FindWeight(update, fitted);
    if (weight == nullptr) {
      return InvalidArgument("the adapter changes ", Quote(update.weight),
                             ", which the base's checkpoint lacks or has resized");
    }
    weight->data = MergedBytes(*weight, update);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> AreMergedIn(std::span<const LowRankUpdate> updates, const Contents& earlier,
                                 const Contents& fitted) {
  double added = 0;
  double unexplained = 0;
  double rounding = 0;
  for (const LowRankUpdate& update : updates) {
    const StoredTensor* const before = FindWeight(update, earlier);
    const StoredTensor* const after = FindWeight(update, fitted);
    if (before == nullptr || after == nullptr) continue;
    const int64_t count = std::min(kComparedRows, after->type.shape[0]);
    ABSL_ASSIGN_OR_RETURN(const at::Tensor old_rows, ReadRows(*before, 0, count));
    ABSL_ASSIGN_OR_RETURN(const at::Tensor new_rows, ReadRows(*after, 0, count));
    ABSL_ASSIGN_OR_RETURN(const at::Tensor change, AddedRows(update, 0, count));
    rounding += std::pow(2 * EpsilonOf(new_rows), 2) * new_rows.square().sum().item<double>();
    added += change.square().sum().item<double>();
    unexplained += new_rows.sub(old_rows).sub(change).square().sum().item<double>();
  }
  // A second round of training can point the same way as the first, so only rounding may differ.
  return unexplained < std::min(added / 2, rounding + (kProductError * added));
}

}  // namespace torchd
