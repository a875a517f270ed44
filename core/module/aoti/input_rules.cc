#include "core/module/aoti/input_rules.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

#include "core/module/value.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

Shape FixedSizes(const InputRule& rule) {
  Shape shape;
  for (const InputRule::Dimension& dimension : rule.dimensions)
    shape.push_back(dimension.size.symbols.empty() ? dimension.size.evaluate({}) : -1);
  return shape;
}

// If exactly one symbol of `expression` has no value, solves `expression == size` for it, rounding
// down. torch.export allows only sizes that are linear in one symbol.
void Solve(const SizeExpression& expression, int64_t size, Symbols& symbols) {
  const auto is_open = [&](const std::string& name) { return !symbols.contains(name); };
  if (std::ranges::count_if(expression.symbols, is_open) != 1) return;
  int64_t& value = symbols[*std::ranges::find_if(expression.symbols, is_open)];
  const int64_t offset = expression.evaluate(symbols);
  value = 1;
  const int64_t slope = expression.evaluate(symbols) - offset;
  if (slope != 0) value = std::max<int64_t>(1, (size - offset) / slope);
}

absl::Status Refuse(const InputRule& rule, const at::Tensor& tensor, std::string_view expected) {
  return BadInput(rule.name, absl::StrCat("is ", Describe(Value(tensor)), "; expected ", expected));
}

absl::Status CheckSizes(const InputRule& rule, const at::Tensor& tensor, const Symbols& symbols,
                        const Symbols& assumed) {
  for (int64_t i = 0; const auto& [expression, least, most] : rule.dimensions) {
    const int64_t size = expression.evaluate(symbols);
    const std::string where = absl::StrCat(" in dimension ", i);
    if (size > most) return Refuse(rule, tensor, absl::StrCat("at most ", most, where));
    if (expression.evaluate(assumed) < least)
      return Refuse(rule, tensor, absl::StrCat("at least ", least, where));
    if (tensor.size(i) == 0 && size != 0 && !expression.symbols.empty())
      return Refuse(rule, tensor, absl::StrCat("at least 1", where));
    if (tensor.size(i++) != size) {
      return Refuse(rule, tensor,
                    absl::StrCat(size, where,
                                 expression.symbols.empty()
                                     ? ""
                                     : ", or other sizes that the package was exported for"));
    }
  }
  return absl::OkStatus();
}

at::Tensor WithStrides(const InputRule& rule, const at::Tensor& tensor, const Symbols& symbols) {
  if (rule.strides.empty()) return tensor.contiguous();
  Shape strides;
  for (const SizeExpression& stride : rule.strides) strides.push_back(stride.evaluate(symbols));
  if (tensor.strides() == at::IntArrayRef(strides)) return tensor;
  return tensor.new_empty_strided(tensor.sizes(), strides).copy_(tensor);
}

}  // namespace

Symbols SmallestSizes(const std::vector<InputRule>& rules) {
  Symbols symbols;
  for (const InputRule& rule : rules) {
    for (const InputRule::Dimension& dimension : rule.dimensions)
      Solve(dimension.size, std::max(dimension.least, kAssumedLeast), symbols);
  }
  return symbols;
}

Shape ShapeAt(const InputRule& rule, const Symbols& sizes) {
  Shape shape;
  for (const InputRule::Dimension& dimension : rule.dimensions)
    shape.push_back(dimension.size.evaluate(sizes));
  return shape;
}

std::vector<ValueSpec> SpecsOf(const std::vector<InputRule>& rules) {
  const Symbols smallest = SmallestSizes(rules);
  std::vector<ValueSpec> specs;
  for (const InputRule& rule : rules) {
    const TensorType example{rule.dtype, ShapeAt(rule, smallest)};
    specs.push_back(
        {.name = rule.name, .dtype = rule.dtype, .shape = FixedSizes(rule), .example = example});
  }
  return specs;
}

absl::Status Conform(const std::vector<InputRule>& rules, const std::set<std::string>& may_be_one,
                     std::vector<at::Tensor>& inputs) {
  Symbols symbols;
  for (size_t i = 0; i < rules.size(); ++i) {
    const InputRule& rule = rules[i];
    const absl::StatusOr<TensorType> type = TypeOf(inputs[i]);
    if (!type.ok() || type->dtype != rule.dtype || type->shape.size() != rule.dimensions.size())
      return Refuse(rule, inputs[i], Describe(TensorType{rule.dtype, FixedSizes(rule)}));
    for (size_t j = 0; j < rule.dimensions.size(); ++j)
      Solve(rule.dimensions[j].size, type->shape[j], symbols);
  }
  Symbols assumed = symbols;
  for (const std::string& name : may_be_one) assumed[name] = std::max(assumed[name], kAssumedLeast);
  for (size_t i = 0; i < rules.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckSizes(rules[i], inputs[i], symbols, assumed));
    inputs[i] = WithStrides(rules[i], inputs[i], symbols);
  }
  return absl::OkStatus();
}

}  // namespace torchd
