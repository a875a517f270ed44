#include "core/module/signature.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"

namespace torchd {

bool FitsShape(const Shape& shape, const Shape& pattern) {
  return std::ranges::equal(
      pattern, shape, [](int64_t wanted, int64_t size) { return wanted == -1 || wanted == size; });
}

const ValueSpec* FindSpec(const std::vector<ValueSpec>& specs, std::string_view name) {
  for (const ValueSpec& spec : specs) {
    if (spec.name == name) return &spec;
  }
  for (const ValueSpec& spec : specs) {
    if (MatchesPattern(spec.name, name)) return &spec;
  }
  return nullptr;
}

ValueSpec* FindOrAddSpec(std::vector<ValueSpec>& specs, const std::string& name) {
  const ValueSpec* found = FindSpec(specs, name);
  if (found == nullptr) return nullptr;
  if (found->name == name) return &specs[found - specs.data()];
  specs.push_back(ValueSpec(*found));
  specs.back().name = name;
  return &specs.back();
}

bool IsWanted(std::span<const std::string> wanted, std::string_view output) {
  return wanted.empty() || std::ranges::any_of(wanted, [&](const std::string& name) {
           return output.starts_with(name) && (output == name || output[name.size()] == '.');
         });
}

std::string OrOutput(const std::string& name) { return name.empty() ? "output" : name; }

std::string ByKey(const std::string& name, std::string_view key) {
  return name.empty() ? std::string(key) : absl::StrCat(name, ".", key);
}

std::string ByIndex(const std::string& name, size_t index) {
  return absl::StrCat(OrOutput(name), ".", index);
}

std::string Describe(const Signature& signature) {
  const auto list = [](const std::vector<ValueSpec>& specs) {
    return absl::StrJoin(specs, ", ", [](std::string* out, const ValueSpec& spec) {
      absl::StrAppend(out, spec.name, spec.optional ? "?: " : ": ", Describe(spec));
    });
  };
  return absl::StrCat(signature.method, "(", list(signature.inputs), ") -> (",
                      list(signature.outputs), ")");
}

std::string Describe(const ValueSpec& spec) {
  if (spec.dtype && spec.shape) return Describe(TensorType{*spec.dtype, *spec.shape});
  if (spec.dtype) return absl::StrCat("a tensor of ", Name(*spec.dtype));
  if (spec.shape) return absl::StrCat("a tensor of shape ", Describe(*spec.shape));
  if (spec.example) return absl::StrCat("a tensor such as ", Describe(*spec.example));
  constexpr std::array kNames = {"None",   "a tensor", "an int",   "a float",
                                 "a bool", "a string", "any value"};
  return kNames[static_cast<size_t>(spec.type)];
}

}  // namespace torchd
