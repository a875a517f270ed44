#include "core/version/declared.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

#include "core/base/text.h"
#include "core/tensor/convert.h"
#include "core/version/positions.h"

namespace torchd {
namespace {

// Finds the module's name for each declared value. A Triton path for a package's value, such as
// KWARGS[mask], identifies the value directly. Other names use the first of these schemes that fits
// all the values: the keys of a lone dict, the method's argument names, the positions in the names
// (INPUT__1), or the order of declaration.
std::vector<std::string> ModuleNames(bool are_inputs, const std::vector<DeclaredValue>& values,
                                     const std::vector<ValueSpec>& specs) {
  const auto own_name = [&](const DeclaredValue& value) {
    if (const ValueSpec* list = FindScalarList(specs, value.name)) return list->name;
    return FindSpec(specs, value.name) != nullptr ? value.name : "";
  };
  const ValueSpec* lone = LoneDict(specs);
  const bool by_key = lone != nullptr;
  const bool by_name = are_inputs && std::ranges::none_of(values, &std::string::empty, own_name);
  const auto is_path = [&](const DeclaredValue& value) {
    return !specs.empty() && !specs[0].call_path.empty() &&
           MatchesAny(std::vector<std::string>{"ARGS[*", "KWARGS[*", "RESULT[*"}, value.name);
  };
  const bool by_position = std::ranges::all_of(values, [&](const DeclaredValue& value) {
    return is_path(value) || PositionIn(value.name).has_value();
  });
  std::vector<std::string> names;
  for (const DeclaredValue& value : values) {
    if (is_path(value)) {
      const std::string path = absl::StrReplaceAll(value.name, {{"'", ""}, {"\"", ""}});
      const auto found = std::ranges::find_if(specs, [&](const ValueSpec& spec) {
        // A lone result can only be the first.
        return spec.call_path == path || (spec.call_path == "RESULT" && path == "RESULT[0]");
      });
      names.push_back(found != specs.end() ? found->name : "");
      continue;
    }
    const size_t position = by_position ? PositionIn(value.name).value_or(0) : names.size();
    names.push_back(by_key    ? MemberOf(lone->name, value.name)
                    : by_name ? own_name(value)
                              : NameAt(specs, position));
  }
  return names;
}

// Variable sizes come from the traced example if it has the same rank, and are otherwise 1.
TensorType ExampleOf(DType dtype, Shape shape, const std::optional<TensorType>& traced) {
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == -1)
      shape[i] = traced && traced->shape.size() == shape.size() ? traced->shape[i] : 1;
  }
  return {dtype, std::move(shape)};
}

// The sizes that vary in `from` carry over, in order, to those that vary in `to`.
at::Tensor Reshaped(const at::Tensor& tensor, const Shape& from, Shape to) {
  auto next = to.begin();
  for (int64_t i = 0; tensor.dim() == std::ssize(from) && i < tensor.dim(); ++i) {
    if (from[i] != -1) continue;
    next = std::find(next, to.end(), -1);
    if (next != to.end()) *next = tensor.size(i);
  }
  return tensor.reshape(to);
}

// Renames `from` to `to`, or for a list "from.N" to "to.N". Nullopt if `name` does not match.
std::optional<std::string> Carried(const std::string& name, const std::string& from,
                                   const std::string& to, bool is_list) {
  if (!is_list) return name == from ? std::optional(to) : std::nullopt;
  if (!name.starts_with(from) || name[from.size()] != '.') return std::nullopt;
  return to + name.substr(from.size());
}

absl::Status Mismatch(std::string_view how) {
  return kDeclaredMismatch.AddTo(Internal("the module's answer does not fit config.pbtxt: ", how));
}

}  // namespace

absl::StatusOr<std::vector<DeclaredBinding::Bound>> DeclaredBinding::Bind(
    std::string_view what, const std::vector<DeclaredValue>& values,
    std::vector<ValueSpec>& specs) {
  std::vector<Bound> bound;
  if (values.empty()) return bound;
  const bool are_inputs = what == "input";
  const std::vector<std::string> names = ModuleNames(are_inputs, values, specs);
  std::vector<ValueSpec> replacements;
  for (size_t i = 0; i < values.size(); ++i) {
    const DeclaredValue& value = values[i];
    const auto misfit = [&](std::string_view why) {
      return InvalidArgument(what, " ", Quote(value.name), " ", why);
    };
    const ValueSpec* found = names[i].empty() ? nullptr : FindSpec(specs, names[i]);
    if (found == nullptr) {
      std::vector<std::string> paths = NamesOf(specs, &ValueSpec::call_path);
      std::erase(paths, "");
      return misfit("has no counterpart" + (paths.empty() ? "" : " among " + QuoteList(paths)));
    }
    if (std::ranges::count(names, names[i]) > 1) return misfit("has the position of another");
    ValueSpec spec = *found;
    const bool is_list = absl::StrContains(names[i], '*');
    const bool is_tensor = spec.type == ValueType::kTensor || spec.type == ValueType::kAny;
    if (is_list && (is_tensor || names[i].find('*') != names[i].size() - 1))
      return misfit(absl::StrCat("stands for ", Quote(names[i]), ", which no one tensor can"));
    if (value.dtype.has_value() == (spec.type == ValueType::kString)) {
      return misfit(absl::StrCat("is ", value.dtype ? Name(*value.dtype) : "a string", ", but ",
                                 Quote(names[i]), " is ", Describe(spec)));
    }
    spec.name = is_list ? value.name + ".*" : value.name;
    spec.optional = is_list || (spec.optional && (value.optional || !are_inputs));
    if (is_tensor) {
      if (are_inputs) spec.example = ExampleOf(*value.dtype, value.shape, spec.example);
      spec.dtype = value.dtype;
      spec.shape = value.shape;
    }
    replacements.push_back(std::move(spec));
    bound.push_back({value, names[i].substr(0, names[i].size() - (is_list ? 2 : 0)), is_list});
  }
  for (const ValueSpec& spec : specs) {
    if (are_inputs && !spec.optional && std::ranges::count(names, spec.name) == 0)
      return InvalidArgument("no input stands for ", Quote(spec.name));
  }
  specs = std::move(replacements);
  return bound;
}

absl::StatusOr<DeclaredBinding> DeclaredBinding::Create(const DeclaredValues& declared,
                                                        Signature& signature) {
  DeclaredBinding binding;
  if (declared.inputs.empty() && declared.outputs.empty()) return binding;
  const std::string context = "config.pbtxt does not fit the module's " + Describe(signature);
  auto inputs = Bind("input", declared.inputs, signature.inputs);
  ABSL_RETURN_IF_ERROR(Annotate(inputs.status(), context));
  auto outputs = Bind("output", declared.outputs, signature.outputs);
  ABSL_RETURN_IF_ERROR(Annotate(outputs.status(), context));
  binding.inputs_ = *std::move(inputs);
  binding.outputs_ = *std::move(outputs);
  return binding;
}

Values DeclaredBinding::ToModule(Values inputs) const {
  for (NamedValue& input : inputs) {
    for (const auto& [value, module_name, is_list] : inputs_) {
      std::optional<std::string> name = Carried(input.name, value.name, module_name, is_list);
      if (!name) continue;
      input.name = *std::move(name);
      if (value.module_shape && input.tensor() != nullptr)
        input.value = Reshaped(*input.tensor(), value.shape, *value.module_shape);
      break;
    }
  }
  return inputs;
}

absl::StatusOr<Values> DeclaredBinding::FromModule(Values outputs) const {
  if (outputs_.empty()) return outputs;
  Values declared;
  for (const auto& [value, module_name, is_list] : outputs_) {
    const size_t before = declared.size();
    for (const NamedValue& output : outputs) {
      if (std::optional<std::string> name = Carried(output.name, module_name, value.name, is_list))
        declared.push_back({*std::move(name), output.value, output.kind});
    }
    if (is_list) continue;
    if (declared.size() == before) {
      return Mismatch(absl::StrCat("there is nothing for output ", Quote(value.name), " among ",
                                   QuoteList(NamesOf(outputs, &NamedValue::name))));
    }
    at::Tensor* tensor = declared.back().tensor();
    if (tensor == nullptr || !value.dtype) continue;
    if (tensor->scalar_type() != ToScalarType(*value.dtype)) {
      return Mismatch(absl::StrCat("output ", Quote(value.name), " is ",
                                   Describe(declared.back().value), ", not ", Name(*value.dtype)));
    }
    if (value.module_shape) *tensor = Reshaped(*tensor, *value.module_shape, value.shape);
  }
  return declared;
}

}  // namespace torchd
