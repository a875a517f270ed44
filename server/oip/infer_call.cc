#include "server/oip/infer_call.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/format/text.h"
#include "core/serving/positions.h"
#include "core/serving/version.h"
#include "core/tensor/convert.h"
#include "proto/datatypes.h"

namespace torchd::oip {
namespace {

// Leaves `out` alone if there is no such parameter.
template <typename Type>
absl::Status Read(const Parameters& parameters, std::string_view name, Type& out) {
  const auto found = std::ranges::find(parameters, name, &Parameters::value_type::first);
  if (found == parameters.end()) return absl::OkStatus();
  constexpr bool kIsNumber = std::is_same_v<Type, int64_t>;
  const Type* value = std::get_if<Type>(&found->second);
  if (value == nullptr || *value < Type()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the parameter ", Quote(name), " must be ",
                     kIsNumber ? "a whole number from 0" : "a string"));
  }
  out = *value;
  return absl::OkStatus();
}

absl::Status TooMany(std::string_view what) {
  return absl::InvalidArgumentError(absl::StrCat("there are more than ", kMaxInputs, " ", what));
}

bool Knows(const std::vector<ValueSpec>& specs, const std::string& name) {
  return FindSpec(specs, name) != nullptr || FindScalarList(specs, name) != nullptr;
}

// A model that declares no names of its own also answers to Triton's conventions.
std::string OwnName(const std::vector<ValueSpec>& specs, const std::string& name, bool is_input,
                    bool is_declared) {
  if (is_declared || Knows(specs, name)) return name;
  if (const ValueSpec* lone = LoneContainer(specs);
      is_input && lone != nullptr && lone->type == ValueType::kTensor)
    return MemberOf(lone->name, name);
  const std::optional<size_t> position = PositionIn(name);
  const std::string found = position ? NameAt(specs, *position) : "";
  if (found.ends_with(".*")) return found.substr(0, found.size() - 2);
  return found.empty() ? name : found;
}

absl::Status Unpack(Tensor tensor, const std::string& name, const std::vector<ValueSpec>& specs,
                    Values& inputs) {
  const ValueSpec* spec = FindSpec(specs, name);
  if (spec == nullptr && FindScalarList(specs, name) != nullptr) {
    if (inputs.size() + tensor.count() > kMaxInputs) return TooMany("inputs and members of lists");
    if (tensor.count() == 0) inputs.push_back({name + ".*"});
    for (size_t i = 0; i < tensor.count(); ++i) {
      ABSL_ASSIGN_OR_RETURN(Value element, ElementOf(tensor, i));
      inputs.push_back({ByIndex(name, i), std::move(element)});
    }
    return absl::OkStatus();
  }
  const bool takes_scalar =
      spec != nullptr && spec->type != ValueType::kTensor && spec->type != ValueType::kAny;
  if (tensor.dtype && !takes_scalar) {
    inputs.push_back({name, std::move(tensor.numbers), std::move(tensor.kind)});
  } else if (spec == nullptr) {
    inputs.push_back({name});  // for the engine to refuse by name
  } else if (tensor.count() == 1) {
    ABSL_ASSIGN_OR_RETURN(Value element, ElementOf(tensor, 0));
    inputs.push_back({name, std::move(element)});
  } else {
    return absl::InvalidArgumentError(
        absl::StrCat("it is ", DatatypeName(tensor.dtype), Describe(tensor.shape), "; expected ",
                     Describe(*spec), takes_scalar ? ", as a tensor of one element" : ""));
  }
  return absl::OkStatus();
}

// Tensors as they are, scalars as tensors of one element, and each list of scalars as one tensor.
absl::StatusOr<std::vector<Tensor>> AsTensors(std::span<const NamedValue> outputs,
                                              const std::vector<ValueSpec>& specs) {
  std::vector<Tensor> tensors;
  for (const ValueSpec& spec : specs) {
    const std::string list = spec.name.substr(0, spec.name.rfind(".*"));
    const auto is_member = [&](const NamedValue& output) {
      return output.name.starts_with(list + ".");
    };
    if (FindScalarList(specs, list) == &spec && list.find('*') == std::string::npos &&
        std::ranges::none_of(outputs, is_member)) {
      ABSL_ASSIGN_OR_RETURN(tensors.emplace_back(), Gather(list, spec.type, {}));
    }
  }
  for (size_t count = 1; !outputs.empty(); outputs = outputs.subspan(std::exchange(count, 1))) {
    const NamedValue& first = outputs[0];
    const auto type = static_cast<ValueType>(first.value.index());
    if (type == ValueType::kNone) continue;
    if (const at::Tensor* numbers = first.tensor()) {
      ABSL_ASSIGN_OR_RETURN(TensorType found, TypeOf(*numbers));
      tensors.push_back(
          {first.name, found.dtype, std::move(found.shape), *numbers, {}, first.kind});
      continue;
    }
    std::string name = first.name.substr(0, first.name.rfind(".0"));
    if (first.name != ByIndex(name, 0) || FindScalarList(specs, name) == nullptr) name = first.name;
    while (count < outputs.size() && outputs[count].name == ByIndex(name, count) &&
           outputs[count].value.index() == first.value.index())
      ++count;
    ABSL_ASSIGN_OR_RETURN(tensors.emplace_back(), Gather(name, type, outputs.first(count)));
  }
  return tensors;
}

// A list of strings has no shape of its own, so it takes the declared one where that can hold it.
void TakeShape(Shape shape, Tensor& strings) {
  int64_t fixed = 1;
  for (const int64_t size : shape) {
    if (size != -1 && __builtin_mul_overflow(fixed, size, &fixed)) return;
  }
  if (fixed == 0 || std::ranges::count(shape, -1) > 1) return;
  std::ranges::replace(shape, -1, std::ssize(strings.strings) / fixed);
  if (ByteSize(DType::kU8, shape).value_or(SIZE_MAX) == strings.count())
    strings.shape = std::move(shape);
}

const DeclaredValue* FindDeclared(const ModelConfig& config, const std::string& name) {
  const auto found = std::ranges::find(config.declared.outputs, name, &DeclaredValue::name);
  return found != config.declared.outputs.end() ? &*found : nullptr;
}

}  // namespace

void ChooseVersion(std::string_view version, PredictRequest& request) {
  // Triton's older clients ask for the latest as -1.
  if (version.empty() || version == "-1") return;
  if (absl::SimpleAtoi(version, &request.version) && request.version > 0) return;
  request.version = 0;
  request.label = version;
}

absl::Status InferCall::SetParameters(const Parameters& parameters) {
  for (const auto& [name, value] : parameters) {
    if (name == "sequence_id" && value != Parameter(int64_t{0}) &&
        value != Parameter(std::string())) {
      return absl::UnimplementedError(
          "torchd has no sequences; a PredictStream call keeps a model's state between requests");
    }
  }
  int64_t micros = 0;
  ABSL_RETURN_IF_ERROR(Read(parameters, "timeout", micros));
  if (micros > 0)
    request.deadline = std::min(request.deadline, absl::Now() + absl::Microseconds(micros));
  ABSL_RETURN_IF_ERROR(Read(parameters, "method", request.method));
  return Read(parameters, "routing_key", request.routing_key);
}

absl::Status InferCall::CheckTensorParameters(const Parameters& parameters) {
  if (std::ranges::count(parameters, "shared_memory_region", &Parameters::value_type::first) == 0)
    return absl::OkStatus();
  return absl::UnimplementedError("torchd has no shared memory; send tensors in the messages");
}

absl::Status InferCall::AddInput(Tensor tensor, const Parameters& parameters) {
  if (inputs_.size() == kMaxInputs) return TooMany("inputs");
  ABSL_RETURN_IF_ERROR(Read(parameters, "kind", tensor.kind));
  inputs_.push_back(std::move(tensor));
  return absl::OkStatus();
}

absl::Status InferCall::AskFor(std::string name, const Parameters& parameters) {
  if (wanted_.size() == kMaxInputs) return TooMany("outputs");
  if (std::ranges::count(wanted_, name, &Wanted::name) > 0)
    return absl::InvalidArgumentError("it is asked for twice");
  ABSL_RETURN_IF_ERROR(CheckTensorParameters(parameters));
  return Read(parameters, "classification", wanted_.emplace_back(std::move(name)).classes);
}

absl::Status InferCall::Adapt(const std::shared_ptr<Version>& version) {
  ABSL_ASSIGN_OR_RETURN(method_, version->interface.Find(request.method));
  routed_ = version;
  const bool is_declared = version->interface.BindingOf(method_->method) != nullptr;
  for (Tensor& tensor : std::exchange(inputs_, {})) {
    const std::string name = OwnName(method_->inputs, tensor.name, true, is_declared);
    const absl::Status unpacked = Unpack(std::move(tensor), name, method_->inputs, request.inputs);
    if (!unpacked.ok()) return Annotate(unpacked, "input " + Quote(name));
  }
  for (Wanted& output : wanted_) {
    output.own_name = OwnName(method_->outputs, output.name, false, is_declared);
    if (Knows(method_->outputs, output.own_name)) continue;
    std::vector<std::string> names;
    names.reserve(method_->outputs.size());
    for (const ValueSpec& spec : method_->outputs) names.push_back(spec.name);
    return absl::InvalidArgumentError(absl::StrCat("there is no output ", Quote(output.name),
                                                   DidYouMean(output.name, names),
                                                   "; the outputs are: ", QuoteList(names)));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> InferCall::Pack(
    const absl::StatusOr<PredictResponse>& response) {
  const std::shared_ptr<Version> version = std::move(routed_);
  inputs_.clear();
  ABSL_RETURN_IF_ERROR(response.status());
  const ModelConfig& config = version->config;
  ABSL_ASSIGN_OR_RETURN(std::vector<Tensor> all, AsTensors(response->outputs, method_->outputs));
  for (Tensor& tensor : all) {
    if (const DeclaredValue* declared = FindDeclared(config, tensor.name);
        declared != nullptr && !tensor.dtype)
      TakeShape(declared->shape, tensor);
  }
  std::vector<Tensor> chosen;
  for (const auto& [name, own_name, classes] : wanted_) {
    const auto found = std::ranges::find(all, own_name, &Tensor::name);
    if (found == all.end())
      return absl::InvalidArgumentError(absl::StrCat("the model gave no output ", Quote(name)));
    chosen.push_back(*found);
    chosen.back().name = name;
    if (classes == 0 || DatatypeName(found->dtype).empty()) continue;
    const DeclaredValue* declared = FindDeclared(config, own_name);
    const bool by_row =
        declared != nullptr ? config.declared.max_batch_size > 0 : found->shape.size() > 1;
    absl::StatusOr<Tensor> top =
        TopClasses(chosen.back(), classes, by_row,
                   declared != nullptr ? declared->labels : std::span<const std::string>());
    ABSL_RETURN_IF_ERROR(Annotate(top.status(), "output " + Quote(name)));
    chosen.back() = *std::move(top);
  }
  if (wanted_.empty()) chosen = std::move(all);
  for (const Tensor& tensor : chosen) {
    if (!tensor.dtype || !DatatypeName(tensor.dtype).empty()) continue;
    return absl::UnimplementedError(absl::StrCat("output ", Quote(tensor.name), " is ",
                                                 Name(*tensor.dtype),
                                                 ", which this protocol lacks; Predict has it"));
  }
  return chosen;
}

}  // namespace torchd::oip
