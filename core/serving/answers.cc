#include "core/serving/answers.h"

#include <algorithm>
#include <cmath>

#include "ATen/ops/scalar_tensor.h"

#include "core/tensor/convert.h"

namespace torchd {
namespace {

// Kernels sum in another order for another batch size, so floats differ in their last digits.
bool Close(const at::Tensor& a, const at::Tensor& b, bool is_coarse) {
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) return false;
  if (BytesOf(a) == BytesOf(b)) return true;
  if (!a.is_floating_point() && !a.is_complex()) return false;
  const at::ScalarType wide = a.is_complex() ? at::kComplexDouble : at::kDouble;
  const double tolerance = a.element_size() >= 4 && !is_coarse ? 1e-4 : 3e-2;
  const double scale = a.to(wide).abs().nan_to_num(0, 0, 0).max().item<double>();
  return a.to(wide).allclose(b.to(wide), tolerance, tolerance * scale, /*equal_nan=*/true);
}

bool Same(const NamedValue& a, const NamedValue& b, bool is_coarse = false) {
  if (a.name != b.name || a.kind != b.kind || a.value.index() != b.value.index()) return false;
  return std::visit(
      [&]<typename T>(const T& value) {
        const T& other = std::get<T>(b.value);
        if constexpr (std::is_same_v<T, at::Tensor>) {
          return Close(value, other, is_coarse);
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
