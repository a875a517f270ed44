#include "core/version/answers.h"

#include <algorithm>
#include <cmath>

#include "ATen/TensorOperators.h"
#include "ATen/ops/scalar_tensor.h"

#include "core/tensor/convert.h"

namespace torchd {
namespace {

// Kernels sum in another order for another batch size, so floats differ in their last digits.
bool Close(const at::Tensor& a, const at::Tensor& b, bool is_coarse, bool by_column) {
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) return false;
  if (BytesOf(a) == BytesOf(b)) return true;
  if (!a.is_floating_point() && !a.is_complex()) return false;
  const at::ScalarType wide = a.is_complex() ? at::kComplexDouble : at::kDouble;
  const double tolerance = a.element_size() >= 4 && !is_coarse ? 1e-4 : 3e-2;
  const at::Tensor sizes = a.to(wide).abs().nan_to_num(0, 0, 0);
  const at::Tensor scale = by_column && a.dim() > 1 ? sizes.flatten(0, -2).amax(0) : sizes.max();
  const at::Tensor is_near = (a.to(wide) - b.to(wide)).abs() <= scale * tolerance;
  return (is_near | a.to(wide).isclose(b.to(wide), tolerance, 0, /*equal_nan=*/true))
      .all()
      .item<bool>();
}

bool Same(const NamedValue& a, const NamedValue& b, bool is_coarse = false,
          bool by_column = false) {
  if (a.name != b.name || a.kind != b.kind || a.value.index() != b.value.index()) return false;
  return std::visit(
      [&]<typename T>(const T& value) {
        const T& other = std::get<T>(b.value);
        if constexpr (std::is_same_v<T, at::Tensor>) {
          return Close(value, other, is_coarse, by_column);
        } else if constexpr (std::is_same_v<T, double>) {
          return value == other || (std::isnan(value) && std::isnan(other)) ||
                 std::abs(value - other) <= 1e-4 * std::abs(value);
        } else {
          return value == other;
        }
      },
      a.value);
}

}  // namespace

bool SameAnswers(const Values& a, const Values& b, bool is_coarse) {
  return std::ranges::equal(a, b,
                            [&](const auto& x, const auto& y) { return Same(x, y, is_coarse); });
}

bool SameColumns(const Values& a, const Values& b, bool is_coarse) {
  return std::ranges::equal(a, b, [&](const auto& x, const auto& y) {
    return Same(x, y, is_coarse, /*by_column=*/true);
  });
}

std::optional<Distance> DistanceBetween(const Values& reference, const Values& other) {
  Distance distance;
  for (const NamedValue& output : reference) {
    const auto twin = std::ranges::find(other, output.name, &NamedValue::name);
    if (twin == other.end()) return std::nullopt;
    const at::Tensor from = AsTensor(output.value);
    const at::Tensor to = AsTensor(twin->value);
    if (from.defined() && to.defined() && from.sizes() == to.sizes()) {
      distance.Add(from, to);
    } else if (!Same(output, *twin)) {
      return std::nullopt;
    }
  }
  return distance;
}

at::Tensor AsTensor(const Value& value) {
  if (const auto* tensor = std::get_if<at::Tensor>(&value)) return *tensor;
  if (const auto* number = std::get_if<int64_t>(&value))
    return at::scalar_tensor(*number, at::kLong);
  if (const auto* number = std::get_if<double>(&value))
    return at::scalar_tensor(*number, at::kDouble);
  if (const auto* truth = std::get_if<bool>(&value)) return at::scalar_tensor(*truth, at::kBool);
  return {};
}

}  // namespace torchd
