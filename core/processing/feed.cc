#include "core/processing/feed.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>

#include "core/base/text.h"
#include "core/tensor/convert.h"

namespace torchd {
namespace {

const ValueSpec* InputNamed(const std::vector<ValueSpec>& inputs, std::string_view name) {
  const auto found = std::ranges::find(inputs, name, &ValueSpec::name);
  return found != inputs.end() ? &*found : nullptr;
}

// The only input of a timm or torchvision model can have any name.
std::string ImageInputAmong(const std::vector<ValueSpec>& inputs) {
  if (InputNamed(inputs, "pixel_values") != nullptr) return "pixel_values";
  if (std::ranges::count(inputs, false, &ValueSpec::optional) != 1) return "";
  const ValueSpec& only = *std::ranges::find(inputs, false, &ValueSpec::optional);
  const size_t rank = only.shape     ? only.shape->size()
                      : only.example ? only.example->shape.size()
                                     : 4;
  const bool is_text_or_sound =
      only.name == "input_ids" || only.name == "input_values" || only.name == "input_features";
  return only.type == ValueType::kTensor && rank == 4 && !is_text_or_sound ? only.name : "";
}

}  // namespace

Feed::Feed(const Signature& module, bool pads_itself)
    : inputs(module.inputs), pads_itself(pads_itself), image_input(ImageInputAmong(inputs)) {
  const ValueSpec* const ids = InputNamed(inputs, "input_ids");
  if (ids != nullptr && ids->shape && ids->shape->size() == 2)
    fixed_length = std::max<int64_t>((*ids->shape)[1], 0);
}

bool Feed::Takes(std::string_view input) const { return InputNamed(inputs, input) != nullptr; }

void Feed::CheckTakesPairs() const {
  if (has_token_types && text->gives_token_types && !Takes("token_type_ids"))
    Reject(
        "the module has no input 'token_type_ids', without which a pair of texts gets a wrong "
        "score");
}

Values Feed::ForText(const Encoding& encoding, size_t prompt_tokens) const {
  if (encoding.tokens.empty()) Reject("it has no tokens");
  Values values;
  AddText(encoding, prompt_tokens, values);
  // An exported CLIP runs both of its towers every time.
  if (image && !InputNamed(inputs, image_input)->optional) Add(image_input, BlankImage(), values);
  RequireAll(values);
  return values;
}

Values Feed::ForImage(const at::Tensor& pixels) const {
  Values values;
  Add(image_input, pixels, values);
  if (text && !InputNamed(inputs, "input_ids")->optional)
    AddText(text->tokenizer->Frame(std::array{std::span<const Token>()}, text->framing), 0, values);
  RequireAll(values);
  return values;
}

at::Tensor Feed::BlankImage() const {
  return image->Apply(at::full({224, 224, 3}, 128, at::kByte));
}

void Feed::AddText(const Encoding& encoding, size_t prompt_tokens, Values& values) const {
  const std::vector<Token>& tokens = encoding.tokens;
  const int64_t length = std::max(std::ssize(tokens), fixed_length);
  if (length > std::ssize(tokens) && !reads_padding && !Takes("attention_mask"))
    Reject("the module takes exactly ", length, " tokens, and no attention_mask to pad them with");
  const auto add = [&](const char* name, bool is_needed, int64_t padding, auto value_at) {
    const ValueSpec* const spec = InputNamed(inputs, name);
    if (spec == nullptr || (spec->optional && !is_needed)) return;
    const at::Tensor row = at::empty({1, length}, at::kLong);
    auto* const data = row.mutable_data_ptr<int64_t>();
    for (int64_t i = 0; i < length; ++i) data[i] = i < std::ssize(tokens) ? value_at(i) : padding;
    Add(name, row, values);
  };
  const bool has_types = text->gives_token_types;
  add("input_ids", true, std::max(text->padding, 0), [&](size_t i) { return tokens[i].id; });
  add("attention_mask", !pads_itself || fixed_length > 0, reads_padding ? 1 : 0,
      [](size_t) { return 1; });
  add("token_type_ids", has_types, 0, [&](size_t i) { return has_types ? tokens[i].type : 0; });
  add("pooling_mask", true, 0, [&](size_t i) { return i >= prompt_tokens ? 1 : 0; });
}

void Feed::Add(const std::string& name, const at::Tensor& tensor, Values& values) const {
  const ValueSpec& spec = *InputNamed(inputs, name);
  const std::optional<DType> dtype = spec.dtype     ? spec.dtype
                                     : spec.example ? std::optional(spec.example->dtype)
                                                    : std::nullopt;
  if (dtype && tensor.is_floating_point() && ClassOf(*dtype) != DTypeClass::kFloat)
    Reject("the module takes ", Quote(name), " as ", Name(*dtype), ", and not as floats");
  values.push_back({name, dtype ? tensor.to(ToScalarType(*dtype)) : tensor, spec.kind});
}

void Feed::RequireAll(const Values& values) const {
  for (const ValueSpec& spec : inputs) {
    if (!spec.optional && std::ranges::count(values, spec.name, &NamedValue::name) == 0)
      Reject("torchd cannot make the module's input ", Quote(spec.name));
  }
}

}  // namespace torchd
