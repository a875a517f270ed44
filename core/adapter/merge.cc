#include "core/adapter/merge.h"

#include <ATen/ops/linalg_qr.h>
#include <ATen/ops/zeros_like.h>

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

// An estimate is taken to lie within this many standard errors of the truth.
constexpr double kStandardErrors = 4;
// Training leaves an update slightly aligned with its base, so the margin is never less than
// this share of the update.
constexpr double kLeastMargin = 0.2;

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

int64_t RowsInBlock(const StoredTensor& weight) {
  return std::max<int64_t>(1, kMergedBlock / std::max<int64_t>(1, weight.type.shape[1]));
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
  const int64_t step = RowsInBlock(weight);
  std::vector<SharedBytes> blocks;
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    blocks.push_back(Deferred(weight.data->size() / rows * count, [=] {
      return CatchErrors([&] { return MergedRows(weight, update, first, count); });
    }));
  }
  return Concatenate(std::move(blocks));
}

// A weight and its update, in orthonormal bases of the update's rows and columns. Both are r by r.
struct Projection {
  at::Tensor weight;
  at::Tensor update;
  double mean_square = 0;  // of the whole weight's elements
};

absl::StatusOr<Projection> Project(const StoredTensor& weight, const LowRankUpdate& update) {
  // Whether tensors may have NaN or infinities is for another check to say.
  ABSL_ASSIGN_OR_RETURN(at::Tensor up, ReadRows(update.up, 0, update.up.type.shape[0]));
  ABSL_ASSIGN_OR_RETURN(at::Tensor down, ReadRows(update.down, 0, update.down.type.shape[0]));
  up = up.nan_to_num(0, 0, 0);
  down = down.t().nan_to_num(0, 0, 0);
  const auto [left, left_factor] = at::linalg_qr(update.is_transposed ? down : up);
  const auto [right, right_factor] = at::linalg_qr(update.is_transposed ? up : down);
  Projection projection{.update = left_factor.mm(right_factor.t()).mul_(update.scale)};
  projection.weight = at::zeros_like(projection.update);
  const int64_t rows = weight.type.shape[0];
  const int64_t step = RowsInBlock(weight);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    ABSL_ASSIGN_OR_RETURN(at::Tensor values, ReadRows(weight, first, count));
    values = values.nan_to_num(0, 0, 0);
    projection.weight.add_(left.narrow(0, first, count).t().mm(values.mm(right)));
    projection.mean_square +=
        values.square().sum().item<double>() / static_cast<double>(rows * weight.type.shape[1]);
  }
  return projection;
}

// Regresses weights on their updates. The slope is the share of the updates that they contain.
class Regression {
 public:
  void Add(const Projection& layer) {
    const auto squares = layer.update.square().sum().item<double>();
    if (squares == 0) return;
    const auto products = layer.weight.mul(layer.update).sum().item<double>();
    // An update that began in the weight's strongest directions, as with PiSSA, meets more noise.
    const auto residual =
        layer.weight.sub(layer.update, products / squares).square().mean().item<double>();
    squares_ += squares;
    products_ += products;
    variance_ += std::max(layer.mean_square, residual) * squares;
  }

  bool is_empty() const { return squares_ == 0; }
  bool is_settled() const { return !is_empty() && error() < kLeastMargin / 2; }
  double slope() const { return products_ / squares_; }
  double margin() const { return std::max(error(), kLeastMargin); }

 private:
  double error() const { return kStandardErrors * std::sqrt(variance_) / squares_; }

  double squares_ = 0;
  double products_ = 0;
  double variance_ = 0;  // of `products_`, for weights that have nothing to do with the update
};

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

absl::StatusOr<Merged> AreMergedIn(std::span<const LowRankUpdate> updates, const Contents& fitted) {
  Regression regression;
  for (const LowRankUpdate& update : updates) {
    const StoredTensor* const weight = FindWeight(update, fitted);
    if (weight == nullptr || regression.is_settled()) continue;
    ABSL_ASSIGN_OR_RETURN(const Projection layer, Project(*weight, update));
    regression.Add(layer);
  }
  if (regression.is_empty()) return Merged::kNo;  // an untrained adapter adds nothing
  const double slope = regression.slope();
  const double margin = regression.margin();
  if (slope > margin) return Merged::kYes;
  return slope > -margin && slope < 1 - margin ? Merged::kNo : Merged::kUnknown;
}

}  // namespace torchd
