#include "core/module/aoti/size_one.h"

#include <algorithm>

#include "ATen/ops/full.h"
#include "ATen/ops/linspace.h"

#include "core/tensor/convert.h"

namespace torchd {
namespace {

// The corner of `tensor` that has `shape`; undefined if it has none.
at::Tensor Corner(at::Tensor tensor, at::IntArrayRef shape) {
  if (tensor.dim() != std::ssize(shape)) return {};
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (shape[dim] > tensor.size(dim)) return {};
    tensor = tensor.narrow(dim, 0, shape[dim]);
  }
  return tensor;
}

// Floats all differ. Integers may be indices or masks, so they are all `integer`.
at::Tensor Sample(const InputRule& rule, const Symbols& sizes, int64_t integer) {
  const at::Tensor filled = at::full(ShapeAt(rule, sizes), integer);
  const bool is_float = ClassOf(rule.dtype) == DTypeClass::kFloat;
  return (is_float ? at::linspace(0.25, 1, filled.numel()).view_as(filled) : filled)
      .to(ToScalarType(rule.dtype));
}

bool StartsAlike(const NamedValue& small, const NamedValue& large) {
  // A lone integer is likely the size itself.
  if (small.tensor() == nullptr || large.tensor() == nullptr ||
      (small.tensor()->dim() == 0 && small.tensor()->scalar_type() == at::kLong)) {
    return true;
  }
  const at::Tensor start = Corner(Dense(*large.tensor()), small.tensor()->sizes());
  if (!start.defined() || start.numel() == 0) return start.defined();
  const at::Tensor expected = start.to(at::kComplexDouble);
  const double tolerance = start.element_size() >= 4 ? 1e-3 : 5e-2;
  const double scale = expected.abs().nan_to_num(0, 0, 0).max().item<double>();
  return Dense(*small.tensor())
      .to(at::kComplexDouble)
      .allclose(expected, tolerance, tolerance * scale, /*equal_nan=*/true);
}

bool MayBeOne(const std::string& symbol, const std::vector<InputRule>& rules,
              const Symbols& smallest, TrialRun run) {
  Symbols sizes = smallest;
  sizes[symbol] = 1;
  for (const int64_t integer : {1, 0}) {
    Values large;
    Values small;
    for (const InputRule& rule : rules) {
      const at::Tensor tensor = Sample(rule, smallest, integer);
      const at::Tensor corner = Corner(tensor, ShapeAt(rule, sizes));
      if (!corner.defined()) return false;
      large.push_back({rule.name, tensor});
      small.push_back({rule.name, corner.clone(at::MemoryFormat::Contiguous)});
    }
    const absl::StatusOr<Values> at_two = run(large);
    if (!at_two.ok()) continue;
    const absl::StatusOr<Values> at_one = run(small);
    return at_one.ok() && std::ranges::equal(*at_one, *at_two, StartsAlike);
  }
  return false;
}

}  // namespace

std::set<std::string> SymbolsThatMayBeOne(const std::vector<InputRule>& rules, TrialRun run) {
  std::set<std::string> symbols;
  const Symbols smallest = SmallestSizes(rules);
  for (const auto& [symbol, size] : smallest) {
    if (size == kAssumedLeast && MayBeOne(symbol, rules, smallest, run)) symbols.insert(symbol);
  }
  return symbols;
}

}  // namespace torchd
