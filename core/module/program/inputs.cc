#include "core/module/program/inputs.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <stdexcept>

#include "absl/container/inlined_vector.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

#include "core/base/text.h"
#include "core/format/array_json.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr size_t kMaxProgramInputs = 4096;
constexpr size_t kMaxGuardsText = size_t{4} << 20U;

using Numbers = absl::InlinedVector<c10::Scalar, 16>;

Value ValueOfConstant(const c10::IValue& constant) {
  if (constant.isInt()) return constant.toInt();
  if (constant.isDouble()) return constant.toDouble();
  if (constant.isBool()) return constant.toBool();
  if (constant.isString()) return constant.toStringRef();
  if (!constant.isNone()) schema::Refuse("an input or output of the type " + constant.tagKind());
  return {};
}

// A constant as Python writes it. An int and the float of the same value give the same text.
std::string TextOfConstant(const Value& value) {
  if (const auto* whole = std::get_if<int64_t>(&value)) return absl::StrCat(*whole);
  if (const auto* real = std::get_if<double>(&value))
    return std::string(absl::StripSuffix(NumberAsJson(*real), ".0"));
  if (const auto* truth = std::get_if<bool>(&value)) return *truth ? "True" : "False";
  if (const auto* text = std::get_if<std::string>(&value)) return absl::StrCat("'", *text, "'");
  return Describe(value);
}

std::vector<Leaf> ValueOrThrow(absl::StatusOr<std::vector<Leaf>> leaves) {
  if (!leaves.ok())
    throw std::invalid_argument(absl::StrCat("its call spec is ", leaves.status().message()));
  return *std::move(leaves);
}

// The names under which a guard's path may be an input: as it is, as a member of *args, or as a
// member of **kwargs.
std::vector<std::string> NamesAt(std::span<const std::string> path) {
  if (path.size() < 2) return {absl::StrJoin(path, ".")};
  const std::string rest = absl::StrJoin(path.subspan(1), ".");
  return {absl::StrCat(path[0], ".", rest), absl::StrCat(path[0], "_", rest), rest};
}

}  // namespace

ValueSpec SpecOf(const Leaf& leaf, const schema::Json& argument, const schema::Json& graph) {
  ValueSpec spec{.name = leaf.name, .call_path = leaf.path};
  const std::string& tag = schema::Tagged(argument).tag;
  if (tag == "as_tensor") {
    const schema::Json& meta = graph.at("tensor_values").at(*schema::NameIn(argument));
    spec.dtype = schema::DTypeIn(meta.at("dtype"));
    spec.shape = schema::SizesIn(meta.at("sizes"), /*as_in_example=*/false);
  } else if (tag.starts_with("as_sym_")) {
    spec.type = tag == "as_sym_int"     ? ValueType::kInt
                : tag == "as_sym_float" ? ValueType::kFloat
                                        : ValueType::kBool;
  } else {
    spec.type =
        static_cast<ValueType>(ValueOfConstant(schema::ConstantIn(argument).value()).index());
    spec.optional = spec.type == ValueType::kNone;
  }
  return spec;
}

CallNames CallNamesOf(const schema::Json& program) {
  CallNames names;
  if (const schema::Json& arguments = CallSpecsOf(program).at("forward_arg_names");
      !arguments.is_null())
    arguments.get_to(names.arguments);
  for (const auto& [type, tuple] :
       program.at("graph_module").at("treespec_namedtuple_fields").items())
    tuple.at("field_names").get_to(names.fields[type]);
  return names;
}

ProgramInputs::ProgramInputs(const schema::Json& program, const CallNames& names) {
  const schema::Json& module = program.at("graph_module");
  const std::string& in_spec = schema::TextIn(CallSpecsOf(program).at("in_spec"));
  const std::vector<Leaf> leaves = ValueOrThrow(ArgumentsOf(in_spec, names));
  if (leaves.size() > kMaxProgramInputs)
    schema::Refuse(absl::StrCat("over ", kMaxProgramInputs, " inputs"));
  for (const schema::Json& spec : schema::ListIn(module.at("signature").at("input_specs"))) {
    if (spec.contains("user_input") || spec.contains("constant_input"))
      AddInput(leaves.at(inputs_.size()), spec, module.at("graph"));
  }
  PlanSymbols(program.at("range_constraints"));
  AddGuards(program.at("guards_code"), ValueOrThrow(ArgumentsOf(in_spec, {names.arguments})));
  Numbers example;
  for (const Size& size : sizes_) example.emplace_back(size.example);
  absl::Status passes = CheckSizes(example);
  passes.Update(CheckGuards(example));
  if (!passes.ok())
    throw std::invalid_argument(
        absl::StrCat("the program's own example fails its checks: ", passes.message()));
}

void ProgramInputs::AddInput(const Leaf& leaf, const schema::Json& spec,
                             const schema::Json& graph) {
  const auto [tag, entry] = schema::Tagged(spec);
  const schema::Json& argument = entry.at(tag == "user_input" ? "arg" : "value");
  Input& input = inputs_.emplace_back();
  input.spec = SpecOf(leaf, argument, graph);
  input.first_size = sizes_.size();
  if (const std::optional<c10::IValue> constant = schema::ConstantIn(argument)) {
    input.fixed = ValueOfConstant(*constant);
    input.spec.optional = true;
    return;
  }
  input.placeholder = *schema::NameIn(argument);
  if (input.spec.type == ValueType::kInt)
    return AddSize(leaf.name, graph.at("sym_int_values").at(input.placeholder));
  if (!input.spec.dtype) schema::Refuse("a float or bool that varies in " + Quote(leaf.name));
  const schema::Json& sizes = graph.at("tensor_values").at(input.placeholder).at("sizes");
  input.spec.example =
      TensorType{*input.spec.dtype, schema::SizesIn(sizes, /*as_in_example=*/true)};
  for (size_t i = 0; i < sizes.size(); ++i)
    AddSize(absl::StrCat(leaf.name, ".size(", i, ")"), sizes[i]);
}

void ProgramInputs::AddSize(const std::string& name, const schema::Json& size) {
  const int64_t example = schema::SizesIn(schema::Json::array({size}), /*as_in_example=*/true)[0];
  Size& added = sizes_.emplace_back(Size{inputs_.size() - 1, name, example});
  if (size.contains("as_int")) {
    added.least = added.most = example;
    return;
  }
  added.expression = Expression::Parse(
      schema::TextIn(size.at("as_expr").at("expr_str")), [&](const Expression::Reference& symbol) {
        const std::string& own_name = symbol.path.at(0);
        return Expression::Variable{symbols_.emplace(own_name, symbols_.size()).first->second,
                                    own_name};
      });
}

// A symbol's value comes from a size that has no other symbol. Such a size also takes its range.
void ProgramInputs::PlanSymbols(const schema::Json& ranges) {
  for (const auto& [name, symbol] : symbols_) {
    const schema::Json& range = ranges.at(name);
    Numbers symbols(symbols_.size());
    for (size_t i = 0; i < sizes_.size(); ++i) {
      Size& size = sizes_[i];
      if (!size.expression || size.expression->variables() != std::set{symbol}) continue;
      if (definitions_.empty() || definitions_.back().first != symbol)
        definitions_.emplace_back(symbol, i);
      const auto at = [&](int64_t value) {
        symbols[symbol] = value;
        return size.expression->Evaluate(symbols).toLong();
      };
      if (const schema::Json& least = range.at("min_val"); !least.is_null()) {
        // Export gives 2 as the least of any free dimension, and PyTorch runs it on 1 too.
        const bool is_default = least == 2 && inputs_[size.input].spec.dtype;
        size.least = at(is_default ? 1 : schema::IntegerIn(least));
      }
      if (const schema::Json& most = range.at("max_val");
          !most.is_null() && most < INT64_MAX / 1024)
        size.most = at(schema::IntegerIn(most));
    }
    if (definitions_.empty() || definitions_.back().first != symbol)
      schema::Refuse("a size that its inputs' shapes do not determine, " + Quote(name));
  }
}

void ProgramInputs::AddGuards(const schema::Json& guards, const std::vector<Leaf>& by_position) {
  std::map<std::string, size_t> by_name;  // a named tuple's members have two names
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!by_name.emplace(inputs_[i].spec.name, i).second)
      schema::Refuse("two inputs named " + Quote(inputs_[i].spec.name));
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    by_name.emplace(by_position.at(i).name, i);
    by_name.emplace(absl::StrCat("flat_args.", i), i);  // in a program that was exported again
  }
  const auto resolve = [&](const Expression::Reference& reference) -> Expression::Variable {
    for (const std::string& name : NamesAt(reference.path)) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) continue;
      const Input& input = inputs_[found->second];
      const size_t dimension = reference.dimension.value_or(0);
      if (!input.fixed && input.spec.shape.has_value() == reference.dimension.has_value() &&
          dimension < input.spec.shape.value_or(Shape{1}).size())
        return {input.first_size + dimension, sizes_[input.first_size + dimension].name};
    }
    schema::Refuse("a guard on " + Quote(absl::StrJoin(reference.path, ".")));
  };
  std::set<std::string_view> seen;
  size_t total = 0;
  for (const schema::Json& guard : schema::ListIn(guards)) {
    const std::string& text = schema::TextIn(guard);
    if (!seen.insert(text).second) continue;
    total += text.size();
    if (total > kMaxGuardsText)
      schema::Refuse(absl::StrCat("over ", HumanBytes(kMaxGuardsText), " of guards"));
    guards_.push_back(Expression::Parse(text, resolve));
  }
}

absl::Status ProgramInputs::Check(const Values& given) const {
  Numbers values;
  for (const Input& input : inputs_) {
    const ValueSpec& spec = input.spec;
    const auto found = std::ranges::find(given, spec.name, &NamedValue::name);
    if (found == given.end() && input.fixed) continue;
    if (found == given.end()) return BadInput(spec.name, "is missing; expected " + Describe(spec));
    const at::Tensor* const tensor = found->tensor();
    if (input.fixed) {
      if (TextOfConstant(found->value) == TextOfConstant(*input.fixed)) continue;
      return BadInput(spec.name,
                      "is fixed in the program, as " + Printable(TextOfConstant(*input.fixed)));
    }
    if (!spec.dtype && std::holds_alternative<int64_t>(found->value)) {
      values.emplace_back(std::get<int64_t>(found->value));
    } else if (spec.dtype && tensor != nullptr &&
               tensor->scalar_type() == ToScalarType(*spec.dtype) &&
               tensor->sizes().size() == spec.shape->size()) {
      values.insert(values.end(), tensor->sizes().begin(), tensor->sizes().end());
    } else {
      return BadInput(spec.name,
                      absl::StrCat("is ", Describe(found->value), "; expected ", Describe(spec)));
    }
  }
  return CatchErrors([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(CheckSizes(values));
    return CheckGuards(values);
  });
}

absl::Status ProgramInputs::CheckSizes(std::span<const c10::Scalar> values) const {
  const auto refuse = [&](size_t i, const auto&... expected) {
    return kNamesInput.AddTo(InvalidArgument(Printable(sizes_[i].name), " is ", values[i].toLong(),
                                             ", and the program was exported for ", expected...));
  };
  for (size_t i = 0; i < sizes_.size(); ++i) {
    const Size& size = sizes_[i];
    const int64_t value = values[i].toLong();
    if (value < size.least) return refuse(i, size.expression ? "at least " : "", size.least);
    if (value > size.most) return refuse(i, size.expression ? "at most " : "", size.most);
  }
  Numbers symbols(symbols_.size());
  for (const auto& [symbol, i] : definitions_) {
    // Export allows only sizes that are linear in one symbol. The next loop catches any other.
    const auto at = [&](int64_t value) {
      symbols[symbol] = value;
      return sizes_[i].expression->Evaluate(symbols).toDouble();
    };
    const double offset = at(0);
    const double slope = std::max(at(1) - offset, 1.0);
    symbols[symbol] = c10::Scalar(std::floor((values[i].toDouble() - offset) / slope)).toLong();
  }
  for (size_t i = 0; i < sizes_.size(); ++i) {
    const std::optional<Expression>& expression = sizes_[i].expression;
    const int64_t expected =
        expression ? expression->Evaluate(symbols).toLong() : values[i].toLong();
    if (expected == values[i].toLong()) continue;
    for (const auto& [symbol, other] : definitions_) {
      if (other != i && expression->variables().contains(symbol))
        return refuse(i, expected, " when ", Printable(sizes_[other].name), " is ",
                      values[other].toLong());
    }
    return refuse(i, "other sizes, such as ", expected);
  }
  return absl::OkStatus();
}

absl::Status ProgramInputs::CheckGuards(std::span<const c10::Scalar> values) const {
  for (const Expression& guard : guards_) {
    if (CatchErrors([&]() -> absl::StatusOr<bool> {
          return guard.Evaluate(values).toBool();
        }).value_or(false))
      continue;
    std::vector<std::string> actual;
    for (const size_t i : guard.variables())
      actual.push_back(absl::StrCat(sizes_[i].name, " is ", values[i].toLong()));
    return kNamesInput.AddTo(InvalidArgument(Printable(absl::StrJoin(actual, " and ")),
                                             ", and the program was exported for inputs where ",
                                             Printable(guard.text().substr(0, 400))));
  }
  return absl::OkStatus();
}

PlainValues ProgramInputs::ExampleFrom(const Contents& saved) const {
  PlainValues example;
  for (const Input& input : inputs_) {
    if (input.fixed) continue;
    if (!input.spec.dtype) {
      example.push_back({input.spec.name, sizes_[input.first_size].example});
      continue;
    }
    const std::string path = absl::StrReplaceAll(
        input.spec.call_path, {{"KWARGS[", "1."}, {"ARGS[", "0."}, {"[", "."}, {"]", ""}});
    const auto tensor = std::ranges::find(saved.tensors, path, &StoredTensor::name);
    if (tensor == saved.tensors.end() || tensor->type != input.spec.example) return {};
    absl::StatusOr<std::string> data = ReadAll(*tensor->data);
    if (!data.ok()) return {};
    example.push_back({input.spec.name, Array{tensor->type, *std::move(data)}});
  }
  return example;
}

}  // namespace torchd
