#include "core/processing/tasks/arguments.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"
#include "core/processing/assets.h"

namespace torchd {
namespace {

std::string NameOfList(const ValueSpec& spec) {
  return std::string(absl::StripSuffix(spec.name, ".*"));
}

void CheckArgument(const ValueSpec& spec, const NamedValue& input) {
  const auto reject = [&](const auto&... parts) { Reject("input ", Quote(input.name), parts...); };
  const bool is_image = spec.name == "image.*";
  const at::Tensor* const tensor = input.tensor();
  if (is_image && tensor != nullptr && tensor->scalar_type() == at::kByte && tensor->dim() == 1)
    return;
  if (static_cast<ValueType>(input.value.index()) != spec.type) {
    reject(" is ", Describe(input.value), "; expected ",
           is_image ? "the bytes of a JPEG, PNG or WebP file" : Describe(spec));
  }
  const auto* const text = std::get_if<std::string>(&input.value);
  if (text == nullptr || is_image) return;
  if (text->size() > kMaxTextBytes)
    reject(" has ", text->size(), " bytes; the limit for a text is ", HumanBytes(kMaxTextBytes));
  if (!IsUtf8(*text)) reject(" is not valid UTF-8");
}

}  // namespace

ValueSpec ListSpec(const std::string& name, bool optional) {
  return {
      .name = name + ".*", .type = ValueType::kString, .optional = optional, .is_in_list = true};
}

ValueSpec OptionSpec(std::string name, ValueType type) {
  return {.name = std::move(name), .type = type, .optional = true};
}

ValueSpec TensorSpecOf(std::string name, DType dtype, Shape shape) {
  return {.name = std::move(name), .dtype = dtype, .shape = std::move(shape)};
}

Arguments::Arguments(const Signature& signature, const Values& inputs) : specs_(signature.inputs) {
  for (const NamedValue& input : inputs) Add(input);
  for (const auto& [name, members] : given_) {
    if (const auto gap = std::ranges::find(members, nullptr); gap != members.end())
      Reject("input ", Quote(ByIndex(name, gap - members.begin())), " is missing");
  }
  for (const ValueSpec& spec : specs_) {
    if (!spec.optional && !given_.contains(NameOfList(spec)))
      Reject("input ", Quote(NameOfList(spec)), " is missing");
  }
}

void Arguments::Add(const NamedValue& input) {
  const std::string name = input.name.substr(0, input.name.find('.'));
  const auto spec = std::ranges::find(specs_, name, NameOfList);
  if (spec != specs_.end() && MarksEmpty(input, name)) Reject("input ", Quote(name), " is empty");
  size_t index = 0;
  if (spec == specs_.end() ||
      (name != input.name && !absl::SimpleAtoi(input.name.substr(name.size() + 1), &index))) {
    const std::vector<std::string> names = NamesOf(specs_, NameOfList);
    Reject("there is no input ", Quote(input.name), DidYouMean(input.name, names),
           "; the inputs are: ", QuoteList(names, names.size()));
  }
  if (name != input.name && !spec->is_in_list)
    Reject("input ", Quote(name), " is a list; expected ", Describe(*spec));
  if (name == input.name && input.value.index() == 0) return;
  if (index >= kMaxItems)
    Reject("input ", Quote(name), " has more than the limit of ", kMaxItems, " members");
  CheckArgument(*spec, input);
  std::vector<const NamedValue*>& members = given_[name];
  members.resize(std::max(members.size(), index + 1));
  if (std::exchange(members[index], &input) != nullptr)
    Reject("input ", Quote(input.name), " is given twice");
}

std::span<const NamedValue* const> Arguments::List(const std::string& name) const {
  const auto found = given_.find(name);
  return found != given_.end() ? found->second : std::span<const NamedValue* const>();
}

std::optional<size_t> Arguments::Choice(const std::string& name,
                                        const std::vector<std::string>& choices) const {
  const std::optional<std::string> value = Get<std::string>(name);
  if (!value) return std::nullopt;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (absl::EqualsIgnoreCase(*value, choices[i])) return i;
  }
  Reject("input ", Quote(name), " is ", Quote(*value), "; expected one of ", QuoteList(choices));
}

std::optional<int64_t> Arguments::Count(const std::string& name) const {
  const std::optional<int64_t> count = Get<int64_t>(name);
  if (count && *count < 1) Reject("input ", Quote(name), " is ", *count, "; expected at least 1");
  return count;
}

}  // namespace torchd
