#include "core/module/aoti/size_one.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ops/full.h"
#include "ATen/ops/linspace.h"

#include "core/tensor/convert.h"

namespace torchd {
namespace {

// The leading slice of `tensor` that has `shape`; undefined if `tensor` is too small.
at::Tensor Corner(at::Tensor tensor, at::IntArrayRef shape) {
  if (tensor.dim() != std::ssize(shape)) return {};
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (shape[dim] > tensor.size(dim)) return {};
    tensor = tensor.narrow(dim, 0, shape[dim]);
  }
  return tensor;
}

// Floats get distinct values. Integers may be indices or masks, so they are all `integer`.
at::Tensor Sample(const InputRule& rule, const Symbols& sizes, int64_t integer) {
  const at::Tensor filled = at::full(ShapeAt(rule, sizes), integer);
  const bool is_float = ClassOf(rule.dtype) == DTypeClass::kFloat;
  return (is_float ? at::linspace(0.25, 1, filled.numel()).view_as(filled) : filled)
      .to(ToScalarType(rule.dtype));
}

// A row-major copy of `corner` in a buffer as large as `whole`, in case the code reads that far.
at::Tensor Padded(const at::Tensor& corner, const at::Tensor& whole) {
  const at::Tensor buffer =
      at::full({whole.numel()}, whole.is_floating_point() ? NAN : 0.0F).to(whole.dtype());
  return buffer.narrow(0, 0, corner.numel()).view(corner.sizes()).copy_(corner);
}

bool IsPrefixOf(const NamedValue& small, const NamedValue& large) {
  // A lone integer is likely the size itself.
  if (small.tensor() == nullptr || large.tensor() == nullptr ||
      (small.tensor()->dim() == 0 && small.tensor()->scalar_type() == at::kLong)) {
    return true;
  }
  const at::Tensor start = Corner(Dense(*large.tensor()), small.tensor()->sizes());
  if (!start.defined() || start.numel() == 0) return start.defined();
  constexpr double kTolerance = 3e-2;  // the code may work in half precision
  const at::Tensor expected = start.to(at::kComplexDouble);
  const auto scale = expected.abs().nan_to_num(0, 0, 0).max().item<double>();
  return Dense(*small.tensor())
      .to(at::kComplexDouble)
      .allclose(expected, kTolerance, kTolerance * scale, /*equal_nan=*/true);
}

bool HasNan(const NamedValue& value) {
  return value.tensor() != nullptr && value.tensor()->isnan().any().item<bool>();
}

// `symbol`, and the symbols that guards require to equal it. An input that the code never reads,
// such as DistilBERT's token_type_ids, has symbols of its own.
std::set<std::string> GroupOf(const std::string& symbol, const std::vector<InputRule>& rules,
                              const SizeGuards& guards) {
  std::set<std::string> group = {symbol};
  for (size_t known = 0; std::exchange(known, group.size()) != group.size();) {
    for (const auto& pair : guards.EqualSizes()) {
      std::set<std::string> tied;
      for (const auto& [input, dimension] : pair) {
        const auto rule = std::ranges::find(rules, input, &InputRule::name);
        if (rule != rules.end() && dimension < rule->dimensions.size())
          tied.merge(std::set(rule->dimensions[dimension].size.symbols));
      }
      if (std::ranges::find_first_of(tied, group) != tied.end()) group.merge(tied);
    }
  }
  return group;
}

bool MayBeOne(const std::set<std::string>& group, const std::vector<InputRule>& rules,
              const Symbols& smallest, TrialRun run) {
  Symbols sizes = smallest;
  for (const std::string& symbol : group) sizes[symbol] = 1;
  for (const int64_t integer : {1, 0}) {
    // Each run has inputs of its own, since it may write to them.
    const auto run_at = [&](const Symbols& at) -> absl::StatusOr<Values> {
      Values inputs;
      for (const InputRule& rule : rules) {
        const at::Tensor whole = Sample(rule, smallest, integer);
        const at::Tensor corner = Corner(whole, ShapeAt(rule, at));
        if (!corner.defined()) return absl::OutOfRangeError("a size grows as the symbol shrinks");
        inputs.push_back({rule.name, Padded(corner, whole)});
      }
      return run(inputs);
    };
    const absl::StatusOr<Values> two = run_at(smallest);
    const absl::StatusOr<Values> again = run_at(smallest);
    const absl::StatusOr<Values> one = run_at(sizes);
    if (!two.ok() || !again.ok() || !one.ok()) continue;
    for (size_t i = 0; i < one->size(); ++i) {
      // A random output cannot be compared, but NaN in it shows that the code read the padding.
      const bool is_random = !IsPrefixOf((*again)[i], (*two)[i]);
      if (is_random ? HasNan((*one)[i]) : !IsPrefixOf((*one)[i], (*two)[i])) return false;
    }
    return true;
  }
  return false;
}

}  // namespace

std::set<std::string> SymbolsThatMayBeOne(const std::vector<InputRule>& rules,
                                          const SizeGuards& guards, TrialRun run) {
  std::set<std::string> symbols;
  const Symbols smallest = SmallestSizes(rules);
  for (const auto& [symbol, size] : smallest) {
    if (size != kAssumedLeast || symbols.contains(symbol)) continue;
    std::set<std::string> group = GroupOf(symbol, rules, guards);
    if (MayBeOne(group, rules, smallest, run)) symbols.merge(group);
  }
  return symbols;
}

}  // namespace torchd
