#include "server/api/open_inference/infer_call.h"

#include <algorithm>
#include <type_traits>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

#include "core/base/text.h"
#include "core/tensor/convert.h"
#include "core/version/positions.h"
#include "core/version/version.h"
#include "proto/datatypes.h"

namespace torchd::oip {
namespace {

constexpr int64_t kUsualLevel = 1000;

// Leaves `out` alone if there is no such parameter.
template <typename Type>
absl::Status Read(const Parameters& parameters, std::string_view name, Type& out) {
  const auto found = std::ranges::find(parameters, name, &Parameters::value_type::first);
  if (found == parameters.end()) return absl::OkStatus();
  constexpr bool kIsNumber = std::is_same_v<Type, int64_t>;
  const Type* value = std::get_if<Type>(&found->second);
  if (value == nullptr || *value < Type()) {
    return InvalidArgument("the parameter ", Quote(name), " must be ",
                           kIsNumber ? "a whole number from 0" : "a string");
  }
  out = *value;
  return absl::OkStatus();
}

absl::Status TooMany(std::string_view what) {
  return InvalidArgument("there are more than ", kMaxInputs, " ", what);
}

bool Knows(const std::vector<ValueSpec>& specs, const std::string& name) {
  return FindSpec(specs, name) != nullptr || FindScalarList(specs, name) != nullptr;
}

// A model that declares no names of its own also answers to Triton's conventions.
std::string OwnName(const std::vector<ValueSpec>& specs, const std::string& name, bool is_input,
                    bool is_declared) {
  if (is_declared || Knows(specs, name)) return name;
  if (const ValueSpec* lone = LoneDict(specs); is_input && lone != nullptr)
    return MemberOf(lone->name, name);
  const std::optional<size_t> position = PositionIn(name);
  const std::string found = position ? NameAt(specs, *position) : "";
  if (found.ends_with(".*")) return found.substr(0, found.size() - 2);
  return found.empty() ? name : found;
}

absl::Status Unpack(Tensor tensor, const std::string& name, const std::vector<ValueSpec>& specs,
                    Values& inputs) {
  const ValueSpec* spec = FindSpec(specs, name);
  const ValueSpec* const list = spec == nullptr ? FindScalarList(specs, name) : nullptr;
  // Numbers for a list of strings stay whole, as they may be the bytes of an image's file.
  if (list != nullptr && (list->type != ValueType::kString || tensor.dtype != DType::kU8)) {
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
    return InvalidArgument("it is ", DatatypeName(tensor.dtype), Describe(tensor.shape),
                           "; expected ", Describe(*spec),
                           takes_scalar ? ", as a tensor of one element" : "");
  }
  return absl::OkStatus();
}

// Tensors as they are, scalars as tensors of one element, and each list of scalars as one tensor.
// The members of a list that has a None in it stay apart.
absl::StatusOr<std::vector<Tensor>> AsTensors(std::span<const NamedValue> outputs,
                                              const std::vector<ValueSpec>& specs) {
  std::vector<Tensor> tensors;
  for (const ValueSpec& spec : specs) {
    const std::string list = spec.name.substr(0, spec.name.rfind(".*"));
    if (FindScalarList(specs, list) == &spec &&
        std::ranges::count(outputs, ByIndex(list, 0), &NamedValue::name) == 0) {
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
    const std::string list = first.name.substr(0, first.name.rfind(".0"));
    bool is_list = first.name == ByIndex(list, 0) && FindScalarList(specs, list) != nullptr;
    for (; is_list && count < outputs.size() && outputs[count].name == ByIndex(list, count);
         ++count)
      is_list = outputs[count].value.index() == first.value.index();
    if (!is_list) count = 1;
    ABSL_ASSIGN_OR_RETURN(tensors.emplace_back(),
                          Gather(is_list ? list : first.name, type, outputs.first(count)));
  }
  return tensors;
}

// A list of strings has no shape of its own, so it takes the declared shape if the count fits.
// `rows` is the request's row count, or 0 if the model has no batch dimension.
void TakeShape(Shape shape, int64_t rows, Tensor& strings) {
  if (rows > 0) shape[0] = rows;
  int64_t fixed = 1;
  for (const int64_t size : shape) {
    if (size != -1 && __builtin_mul_overflow(fixed, size, &fixed)) return;
  }
  if (fixed == 0 || std::ranges::count(shape, -1) > 1) return;
  std::ranges::replace(shape, -1, std::ssize(strings.strings) / fixed);
  if (ByteSize(DType::kU8, shape).value_or(SIZE_MAX) == strings.count())
    strings.shape = std::move(shape);
}

const DeclaredValue* FindDeclared(const std::vector<DeclaredValue>& values,
                                  const std::string& name) {
  const auto found = std::ranges::find(values, name, &DeclaredValue::name);
  return found != values.end() ? &*found : nullptr;
}

template <typename Items>
absl::Status NoSuchOutput(const std::string& name, const Items& outputs) {
  const std::vector<std::string> names = NamesOf(outputs, &Items::value_type::name);
  return InvalidArgument("there is no output ", Quote(name), DidYouMean(name, names),
                         "; the outputs are: ", QuoteList(names));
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
      return Unimplemented(
          "torchd has no sequences; a PredictStream call keeps a model's state between requests");
    }
  }
  parameters_ = parameters;
  ABSL_RETURN_IF_ERROR(Read(parameters, "timeout", timeout_micros_));
  ABSL_RETURN_IF_ERROR(Read(parameters, "priority", priority_level_));
  ABSL_RETURN_IF_ERROR(Read(parameters, "method", request.method));
  return Read(parameters, "routing_key", request.routing_key);
}

absl::Status InferCall::CheckTensorParameters(const Parameters& parameters) {
  if (std::ranges::count(parameters, "shared_memory_region", &Parameters::value_type::first) == 0)
    return absl::OkStatus();
  return Unimplemented("torchd has no shared memory; send tensors in the messages");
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
    return InvalidArgument("it is asked for twice");
  ABSL_RETURN_IF_ERROR(CheckTensorParameters(parameters));
  return Read(parameters, "classification", wanted_.emplace_back(std::move(name)).classes);
}

absl::Status InferCall::Adapt(const Version& version) {
  if (request.method.empty()) request.method = version.interface.MethodFor(inputs_);
  ABSL_ASSIGN_OR_RETURN(method_, version.interface.Find(request.method));
  const bool is_declared = version.interface.BindingOf(method_->method) != nullptr;
  // Triton ignores `timeout` unless the config allows it, so its clients may send any value.
  if (is_declared && !version.config->declared.allows_timeouts) timeout_micros_ = 0;
  if (timeout_micros_ > 0) request.start_by = absl::Now() + absl::Microseconds(timeout_micros_);
  // Level 1 is the highest.
  const int64_t usual = is_declared ? version.config->declared.default_priority_level : kUsualLevel;
  if (priority_level_ > 0 && usual > 0)
    request.priority = static_cast<int32_t>(usual - std::min<int64_t>(priority_level_, INT32_MAX));
  ABSL_RETURN_IF_ERROR(AdaptInputs(version));
  for (Wanted& output : wanted_) {
    output.own_name = OwnName(method_->outputs, output.name, false, is_declared);
    if (!Knows(method_->outputs, output.own_name))
      return NoSuchOutput(output.name, method_->outputs);

    request.outputs.push_back(output.own_name);
  }
  // Accept reports a missing output, with the names of those that there are.
  if (std::ranges::any_of(request.outputs,
                          [&](const std::string& name) {
                            return std::ranges::count(method_->outputs, name, &ValueSpec::name) ==
                                   0;
                          }) &&
      version.interface.TaskOf(request.method) == nullptr)
    request.outputs.clear();
  if (version.interface.TaskOf(request.method) == nullptr) return absl::OkStatus();
  // A task's options may come as parameters.
  for (const auto& [name, value] : parameters_) {
    const std::vector<std::string> general = {
        "method",       "routing_key", "timeout", "priority", "binary_data_output",
        "content_type", "sequence_*",  "triton_*"};
    if (!MatchesAny(general, name))
      request.inputs.push_back({name, std::visit([](auto plain) { return Value(plain); }, value)});
  }
  return absl::OkStatus();
}

absl::Status InferCall::AdaptInputs(const Version& version) {
  const bool is_declared = version.interface.BindingOf(method_->method) != nullptr;
  if (!inputs_.empty() && !inputs_[0].shape.empty()) rows_ = inputs_[0].shape[0];
  for (Tensor& tensor : std::exchange(inputs_, {})) {
    const std::string name = OwnName(method_->inputs, tensor.name, true, is_declared);
    // The engine checks the shapes of numbers, but sees strings one by one.
    const DeclaredValue* declared =
        is_declared ? FindDeclared(version.config->declared.inputs, name) : nullptr;
    if (declared != nullptr && !declared->dtype && !FitsShape(tensor.shape, declared->shape)) {
      return InvalidArgument("input ", Quote(name), " has the shape ", Describe(tensor.shape),
                             "; expected ", Describe(declared->shape));
    }
    // Rows of two texts may be meant as pairs.
    if (!tensor.dtype && !tensor.shape.empty() && std::cmp_less(tensor.shape[0], tensor.count()) &&
        version.interface.TaskOf(request.method) != nullptr) {
      return InvalidArgument("input ", Quote(name), " has the shape ", Describe(tensor.shape),
                             "; expected [N] or [N,1]");
    }
    const absl::Status unpacked = Unpack(std::move(tensor), name, method_->inputs, request.inputs);
    if (!unpacked.ok()) return Annotate(unpacked, "input " + Quote(name));
  }
  return absl::OkStatus();
}

absl::Status InferCall::Accept(const Version& version, const PredictResponse& response) {
  // The outputs are copied into the reply, and the reply into the network's buffers. The inputs are
  // freed first.
  const auto bytes_of = [](const Values& values) {
    size_t bytes = 0;
    for (const NamedValue& value : values)
      bytes += value.tensor() != nullptr ? value.tensor()->nbytes() : 0;
    return bytes;
  };
  const size_t copies = 2 * bytes_of(response.outputs);
  const size_t needed = copies - std::min(copies, bytes_of(request.inputs));
  ABSL_RETURN_IF_ERROR(Annotate(version.budget->TryReserve(needed).status(), "the reply"));
  const DeclaredValues& config = version.config->declared;
  const bool has_batches = config.max_batch_size > 0;
  ABSL_ASSIGN_OR_RETURN(std::vector<Tensor> all, AsTensors(response.outputs, method_->outputs));
  for (Tensor& tensor : all) {
    const DeclaredValue* declared = FindDeclared(config.outputs, tensor.name);
    if (declared != nullptr && !tensor.dtype)
      TakeShape(declared->shape, has_batches ? rows_ : 0, tensor);
  }
  for (const auto& [name, own_name, classes] : wanted_) {
    const auto found = std::ranges::find(all, own_name, &Tensor::name);
    if (found == all.end()) return NoSuchOutput(name, all);
    Tensor& output = outputs_.emplace_back(*found);
    output.name = name;
    if (classes == 0 || DatatypeName(output.dtype).empty()) continue;
    const DeclaredValue* declared = FindDeclared(config.outputs, own_name);
    absl::StatusOr<Tensor> top = declared != nullptr
                                     ? TopClasses(output, classes, has_batches, declared->labels)
                                     : TopClasses(output, classes, output.shape.size() > 1, {});
    ABSL_RETURN_IF_ERROR(Annotate(top.status(), "output " + Quote(name)));
    output = *std::move(top);
  }
  if (wanted_.empty()) outputs_ = std::move(all);
  for (const Tensor& tensor : outputs_) {
    if (!tensor.dtype || !DatatypeName(tensor.dtype).empty()) continue;
    return Unimplemented("output ", Quote(tensor.name), " is ", Name(*tensor.dtype),
                         ", which this protocol lacks; Predict has it");
  }
  return CheckOutputs(outputs_);
}

absl::StatusOr<std::vector<Tensor>> InferCall::TakeOutputs(const absl::Status& result) {
  inputs_.clear();
  std::vector<Tensor> outputs = std::exchange(outputs_, {});
  if (absl::IsDeadlineExceeded(result) && timeout_micros_ > 0) {
    return absl::DeadlineExceededError(absl::StrCat(
        result.message(), "; its parameter 'timeout' is ", timeout_micros_, " microseconds"));
  }
  ABSL_RETURN_IF_ERROR(result);
  return outputs;
}

}  // namespace torchd::oip
