#include "core/version/interface.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

#include "core/base/text.h"
#include "core/tensor/convert.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

constexpr size_t kMaxInputsExplained = 8;

absl::Status NoSuch(std::string_view what, std::string_view name,
                    const std::vector<std::string>& names) {
  return InvalidArgument("there is no ", what, " ", Quote(name), DidYouMean(name, names), "; the ",
                         what, "s are: ", QuoteList(names));
}

template <typename Items>
absl::Status CheckDistinct(std::string_view what, const Items& items) {
  absl::InlinedVector<std::string_view, 8> names;
  for (const auto& item : items) names.push_back(item.name);
  std::ranges::sort(names);
  const auto* repeated = std::ranges::adjacent_find(names);
  if (repeated == names.end()) return absl::OkStatus();
  return InvalidArgument("two ", what, "s are named ", Quote(*repeated));
}

absl::StatusOr<ValueSpec*> ConfiguredSpec(std::string_view what, std::vector<ValueSpec>& specs,
                                          const std::string& name) {
  if (ValueSpec* spec = FindOrAddSpec(specs, name)) return spec;
  return Annotate(NoSuch(what, name, NamesOf(specs, &ValueSpec::name)),
                  "the config does not fit the module");
}

bool Fits(const ValueSpec& spec, const NamedValue& input) {
  const auto type = static_cast<ValueType>(input.value.index());
  if (type == ValueType::kNone) return spec.optional;
  if (type == ValueType::kInt && spec.type == ValueType::kFloat) return true;
  if (type != spec.type && spec.type != ValueType::kAny) return false;
  if (!spec.dtype && !spec.shape) return true;
  if (input.tensor() == nullptr) return false;
  const absl::StatusOr<TensorType> given = TypeOf(*input.tensor());
  if (!given.ok() || (spec.dtype && given->dtype != *spec.dtype)) return false;
  return !spec.shape || FitsShape(given->shape, *spec.shape);
}

// Checks by pattern, because a container of containers has no spec called "NAME.*".
bool MarksEmptyContainer(const std::vector<ValueSpec>& specs, const NamedValue& input) {
  return input.value.index() == 0 && input.name.ends_with(".*") &&
         std::ranges::any_of(
             specs, [&](const ValueSpec& spec) { return MatchesMemberOf(spec.name, input.name); });
}

absl::Status CheckKind(const ValueSpec& spec, const NamedValue& input, const KindHierarchy& kinds) {
  if (input.tensor() == nullptr || (spec.kind.empty() && input.kind.empty()))
    return absl::OkStatus();
  const std::string subject = absl::StrCat("input ", Quote(input.name));
  const absl::StatusOr<Kind> kind = kinds.Find(input.kind);
  ABSL_RETURN_IF_ERROR(Annotate(kind.status(), subject));
  ABSL_ASSIGN_OR_RETURN(const Kind required, kinds.Find(spec.kind));
  if (kind->IsA(required)) return absl::OkStatus();
  return InvalidArgument(subject, *kind ? " has the kind " + Quote(input.kind) : " has no kind",
                         "; expected ", Quote(spec.kind), " or one derived from it");
}

absl::Status CheckInputs(const std::vector<ValueSpec>& specs, const Values& inputs,
                         const KindHierarchy& kinds) {
  for (const NamedValue& input : inputs) {
    const ValueSpec* spec = FindSpec(specs, input.name);
    if (spec == nullptr && MarksEmptyContainer(specs, input)) continue;
    if (spec == nullptr) return NoSuch("input", input.name, NamesOf(specs, &ValueSpec::name));

    if (!Fits(*spec, input)) {
      return InvalidArgument("input ", Quote(input.name), " is ", Describe(input.value),
                             "; expected ", Describe(*spec));
    }
    ABSL_RETURN_IF_ERROR(CheckKind(*spec, input, kinds));
  }
  for (const ValueSpec& spec : specs) {
    if (!spec.optional && std::ranges::find(inputs, spec.name, &NamedValue::name) == inputs.end())
      return InvalidArgument("input ", Quote(spec.name), " is missing; expected ", Describe(spec));
  }
  return absl::OkStatus();
}

void AddExample(const TensorType& type, ValueSpec& spec) {
  Shape usual = spec.usual_shape.value_or(spec.example.value_or(type).shape);
  if (usual.size() != type.shape.size()) usual.assign(type.shape.size(), -1);
  for (size_t i = 0; i < usual.size(); ++i) {
    if (usual[i] != type.shape[i]) usual[i] = -1;
  }
  spec.usual_shape = std::move(usual);
  spec.example = type;
}

bool IsPattern(const ValueSpec& spec) { return absl::StrContains(spec.name, '*'); }

// A bad index is about an input's values, so describing its type would mislead. TorchScript and
// packages report one only as text; this chooses nothing but the wording of the message.
bool MentionsBadIndex(const absl::Status& failure) {
  return failure.message().starts_with("index out of");
}

}  // namespace

absl::StatusOr<Interface> Interface::Create(std::vector<Signature> signatures,
                                            const ModelConfig& config) {
  Interface interface;
  ABSL_ASSIGN_OR_RETURN(interface.kinds_, KindHierarchy::Create(config.kinds));
  const auto method = std::ranges::find(signatures, config.method, &Signature::method);
  if (method == signatures.end()) {
    return InvalidArgument(
        NoSuch("method", config.method, NamesOf(signatures, &Signature::method)).message(),
        "; choose one with `method` in the model's config");
  }
  std::rotate(signatures.begin(), method, method + 1);
  interface.signatures_ = std::move(signatures);
  interface.module_methods_ = interface.signatures_.size();
  ABSL_RETURN_IF_ERROR(interface.Find("").status());

  Signature& signature = interface.signatures_[0];
  ABSL_ASSIGN_OR_RETURN(interface.binding_, DeclaredBinding::Create(config.declared, signature));
  for (const auto& [name, input] : config.inputs) {
    ABSL_ASSIGN_OR_RETURN(ValueSpec* const found, ConfiguredSpec("input", signature.inputs, name));
    ValueSpec& spec = *found;
    if ((input.dtype || input.shape || !input.kind.empty()) && spec.type != ValueType::kTensor &&
        spec.type != ValueType::kAny) {
      return InvalidArgument("the config gives input ", Quote(name),
                             " a dtype, shape or kind, but it is ", Describe(spec));
    }
    if (input.dtype) spec.dtype = input.dtype;
    if (input.shape) spec.shape = input.shape;
    if (!input.kind.empty()) spec.kind = input.kind;
    if (input.rename.empty()) continue;
    interface.public_inputs_[name] = input.rename;
    interface.module_inputs_[input.rename] = name;
  }
  for (const auto& [name, output] : config.outputs) {
    ABSL_ASSIGN_OR_RETURN(ValueSpec* const spec, ConfiguredSpec("output", signature.outputs, name));
    if (!output.kind.empty()) spec->kind = output.kind;
    if (!output.rename.empty()) interface.public_outputs_[name] = output.rename;
  }
  for (const auto& [specs, names] : {std::pair(&signature.inputs, &interface.public_inputs_),
                                     std::pair(&signature.outputs, &interface.public_outputs_)}) {
    for (ValueSpec& spec : *specs) {
      if (IsPattern(spec) && names->contains(spec.name)) {
        return InvalidArgument("the config renames ", Quote(spec.name),
                               "; rename each member instead");
      }
      spec.name = interface.Renamed(signature, *names, spec.name);
    }
  }
  ABSL_RETURN_IF_ERROR(
      Annotate(CheckDistinct("input", signature.inputs), "after the config's renames"));
  if (!config.outputs.empty()) {
    ABSL_RETURN_IF_ERROR(
        Annotate(CheckDistinct("output", signature.outputs), "after the config's renames"));
  }
  return interface;
}

void Interface::SetProcessing(std::shared_ptr<const Processing> processing) {
  processing_ = std::move(processing);
  signatures_.resize(module_methods_);
  for (const Task& task : processing_->tasks) {
    if (std::ranges::count(signatures_, task.signature.method, &Signature::method) == 0)
      signatures_.push_back(task.signature);
  }
}

const Task* Interface::TaskOf(std::string_view method) const {
  const auto tasks = std::span(signatures_).subspan(module_methods_);
  if (std::ranges::count(tasks, method, &Signature::method) == 0) return nullptr;
  return &*std::ranges::find(processing_->tasks, method,
                             [](const Task& task) { return task.signature.method; });
}

bool Interface::IsOnlyForTasks(const std::string& list, std::string_view input) const {
  return IsWanted({&list, 1}, input) && FindSpec(signatures_[0].inputs, list) == nullptr &&
         FindSpec(signatures_[0].inputs, ByIndex(list, 0)) == nullptr;
}

std::string Interface::MethodForNames(const std::vector<std::string>& inputs) const {
  const auto has = [&](const std::string& list) {
    return std::ranges::any_of(inputs,
                               [&](const std::string& name) { return IsOnlyForTasks(list, name); });
  };
  if (!has("text") && !has("image")) return "";
  for (const Signature& task : std::span(signatures_).subspan(module_methods_)) {
    if (task.method != "tokenize" && (task.method != "rerank" || has("query"))) return task.method;
  }
  return "";
}

absl::StatusOr<const Signature*> Interface::Find(std::string_view method) const {
  const auto found = method.empty() ? signatures_.begin()
                                    : std::ranges::find(signatures_, method, &Signature::method);
  if (found == signatures_.end()) {
    const std::vector<std::string> names = NamesOf(signatures_, &Signature::method);
    if (!Processing::IsNameOfTask(method)) return NoSuch("method", method, names);
    return InvalidArgument("there is no method ", Quote(method), ", because ",
                           processing_->WhyMissing(), "; the methods are: ", QuoteList(names));
  }
  if (!found->unsupported_reason.empty()) {
    return InvalidArgument("method ", Quote(found->method),
                           " cannot be served: ", found->unsupported_reason);
  }
  return &*found;
}

absl::Status Interface::Accept(const Signature& signature, Values& inputs) const {
  if (TaskOf(signature.method) != nullptr) return Check(signature, inputs);
  if (absl::Status checked = CheckInputs(signature.inputs, inputs, kinds_); !checked.ok()) {
    const bool is_for_task = std::ranges::any_of(inputs, [&](const NamedValue& input) {
      return IsOnlyForTasks("text", input.name) || IsOnlyForTasks("image", input.name);
    });
    if (!is_for_task || (processing_->problems.empty() && processing_->limits.empty()))
      return checked;
    return InvalidArgument("it takes no texts or images, because ", processing_->WhyMissing());
  }
  for (NamedValue& input : inputs) input.name = Renamed(signature, module_inputs_, input.name);
  ABSL_RETURN_IF_ERROR(CheckDistinct("input", inputs));
  if (!signature.check) return absl::OkStatus();
  // A run checks too, but a batch could pass where one of its requests would not.
  const DeclaredBinding* const binding = BindingOf(signature.method);
  return binding == nullptr
             ? signature.check(inputs)
             : CatchErrors([&] { return signature.check(binding->ToModule(inputs)); });
}

absl::StatusOr<std::vector<std::string>> Interface::AcceptWanted(
    const Signature& signature, std::vector<std::string> wanted) const {
  for (std::string& name : wanted) {
    const auto holds = [&](const ValueSpec& spec) {
      return MatchesPattern(spec.name, name) || MatchesMemberOf(spec.name, name);
    };
    if (std::ranges::none_of(signature.outputs, holds))
      return NoSuch("output", name, NamesOf(signature.outputs, &ValueSpec::name));
    for (const auto& [own, renamed] : public_outputs_) {
      if (renamed != name || &signature != signatures_.data()) continue;
      name = own;
      break;
    }
  }
  // A binding needs all the outputs that it declares, and a new name may put one in a container.
  const auto is_in_container = [](const auto& rename) {
    return absl::StrContains(rename.second, '.');
  };
  if (BindingOf(signature.method) != nullptr ||
      std::ranges::any_of(public_outputs_, is_in_container))
    wanted.clear();
  return wanted;
}

absl::Status Interface::KeepWanted(const Signature& signature, std::span<const std::string> wanted,
                                   Values& outputs) {
  for (const std::string& name : wanted) {
    const auto is_it = [&](const NamedValue& output) { return IsWanted({&name, 1}, output.name); };
    const bool may_be_empty =
        std::ranges::count(signature.outputs, name + ".*", &ValueSpec::name) > 0;
    if (!may_be_empty && std::ranges::none_of(outputs, is_it))
      return InvalidArgument("the model gave no output ", Quote(name));
  }
  std::erase_if(outputs, [&](const NamedValue& output) { return !IsWanted(wanted, output.name); });
  return absl::OkStatus();
}

absl::Status Interface::Check(const Signature& signature, Values inputs) const {
  if (const Task* task = TaskOf(signature.method)) return TaskRun::Start(*task, inputs).status();
  for (NamedValue& input : inputs) input.name = Renamed(signature, public_inputs_, input.name);
  return CheckInputs(signature.inputs, inputs, kinds_);
}

absl::Status Interface::Present(const Signature& signature, Values& outputs) const {
  for (NamedValue& output : outputs) {
    output.name = Renamed(signature, public_outputs_, output.name);
    if (kinds_.empty() || output.tensor() == nullptr) continue;
    const ValueSpec* spec = FindSpec(signature.outputs, output.name);
    if (spec != nullptr && !spec->kind.empty()) output.kind = spec->kind;
  }
  return CheckDistinct("output", outputs);
}

absl::Status Interface::Explain(const absl::Status& failure, const Signature& signature,
                                const Values& inputs, const PlainValues* answered) const {
  if (kNamesInput.IsOn(failure) || MentionsBadIndex(failure) || TaskOf(signature.method) != nullptr)
    return failure;
  std::string message(failure.message());
  for (const NamedValue& input :
       std::span(inputs).first(std::min(inputs.size(), kMaxInputsExplained))) {
    const std::string name = Renamed(signature, public_inputs_, input.name);
    absl::StrAppend(&message, "; input ", Quote(name), " is ", Describe(input.value));
    const ValueSpec* spec = FindSpec(signature.inputs, name);
    std::optional<TensorType> good = spec != nullptr ? spec->example : std::nullopt;
    if (!good && answered != nullptr) {
      const auto earlier = std::ranges::find(*answered, input.name, &NamedPlainValue::name);
      const Array* array =
          earlier != answered->end() ? std::get_if<Array>(&earlier->value) : nullptr;
      if (array != nullptr) good = array->type;
    }
    if (good && Describe(*good) != Describe(input.value)) {
      absl::StrAppend(&message, ", where ", Describe(*good), " is known to work");
    }
  }
  return Reword(failure, message);
}

void Interface::Learn(std::string_view method, const PlainValues& inputs, const Values& outputs) {
  Signature& signature = *std::ranges::find(signatures_, method, &Signature::method);
  const auto learn = [&](std::vector<ValueSpec>& specs, const std::string& name,
                         const TensorType& type) {
    if (ValueSpec* spec = FindOrAddSpec(specs, name)) AddExample(type, *spec);
  };
  for (const auto& [name, value, kind] : inputs) {
    if (const auto* array = std::get_if<Array>(&value)) {
      learn(signature.inputs, Renamed(signature, public_inputs_, name), array->type);
    }
  }
  for (const NamedValue& output : outputs) {
    if (output.tensor() == nullptr) continue;
    learn(signature.outputs, Renamed(signature, public_outputs_, output.name),
          *TypeOf(*output.tensor()));
  }
}

void Interface::ForgetExamples() {
  for (ValueSpec& spec : signatures_[0].inputs) spec.example.reset();
}

std::string Interface::Renamed(const Signature& signature, const Names& names,
                               const std::string& name) const {
  if (names.empty() || &signature != signatures_.data()) return name;
  const auto found = names.find(name);
  return found == names.end() ? name : found->second;
}

}  // namespace torchd
