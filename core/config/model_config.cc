#include "core/config/model_config.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"
#include "core/config/fields.h"
#include "core/format/nested.h"

namespace torchd {
namespace {

absl::Status Refuse(std::string_view key, std::string_view rule) {
  absl::Status status = InvalidArgument(key, " must be ", rule);
  status.SetPayload(kRefusedKey, absl::Cord(key));
  return status;
}

// Errors call the value `key` + `owner`: "batching.max_size", or "tolerance" + " of gate 1".
template <typename T>
absl::Status CheckRanges(const T& value, const fields::Range& range, const std::string& key,
                         const std::string& owner) {
  absl::Status status;
  if constexpr (fields::Section<T>) {
    fields::ForEach(value, [&](const auto& field, const auto& member) {
      status.Update(CheckRanges(member, field.range, PathTo(key, std::string(field.key)), owner));
    });
  } else if constexpr (fields::Optional<T>) {
    if (value) status = CheckRanges(*value, range, key, owner);
  } else if constexpr (fields::List<T>) {
    for (size_t i = 0; i < value.size(); ++i) {
      const std::string item = absl::StrCat(" of ", absl::StripSuffix(key, "s"), " ", i + 1);
      status.Update(fields::Section<typename T::value_type>
                        ? CheckRanges(value[i], range, "", item)
                        : CheckRanges(value[i], range, key, owner));
    }
  } else if constexpr (fields::Map<T>) {
    for (const auto& [name, member] : value)
      status.Update(CheckRanges(member, range, PathTo(key, Printable(name)), owner));
  } else if constexpr (std::is_same_v<T, absl::Duration>) {
    status = CheckRanges(absl::ToDoubleSeconds(value), range, key, owner);
  } else if constexpr (std::is_arithmetic_v<T>) {
    const auto number = static_cast<double>(value);
    const bool is_within = number >= range.min && number <= range.max;  // NaN is not
    if (!range.words.empty() && !is_within) status = Refuse(key + owner, range.words);
  }
  return status;
}

absl::Status CheckKinds(const ModelConfig& config) {
  const absl::StatusOr<KindHierarchy> kinds = KindHierarchy::Create(config.kinds);
  ABSL_RETURN_IF_ERROR(Annotate(kinds.status(), "kinds"));
  for (const auto& [name, output] : config.outputs)
    ABSL_RETURN_IF_ERROR(Annotate(kinds->Find(output.kind).status(), "output " + Quote(name)));
  for (const auto& [name, input] : config.inputs)
    ABSL_RETURN_IF_ERROR(Annotate(kinds->Find(input.kind).status(), "input " + Quote(name)));
  return absl::OkStatus();
}

absl::Status CheckPadding(const ModelConfig& config) {
  bool pads = false;
  for (const auto& [name, input] : config.inputs) {
    pads = pads || input.pad.has_value();
    if (input.pad && input.shape &&
        (input.pad->dim >= std::ssize(*input.shape) || (*input.shape)[input.pad->dim] != -1))
      return Refuse("inputs." + Printable(name) + ".pad",
                    "along a dimension that is -1 in the input's shape");
  }
  for (const auto& [name, output] : config.outputs) {
    if (!output.trim.empty() && !pads)
      return Refuse("outputs." + Printable(name) + ".trim", "given with the `pad` of an input");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const ModelConfig& config) {
  ABSL_RETURN_IF_ERROR(CheckRanges(config, {}, "", ""));
  ABSL_RETURN_IF_ERROR(CheckKinds(config));
  ABSL_RETURN_IF_ERROR(CheckPadding(config));
  if (!config.optimize && config.precision != Precision::kFp32)
    return Refuse("precision", "fp32 when optimize is false");
  if (config.no_gates && !config.gates.empty())
    return Refuse("no_gates", "false when there are gates");
  for (size_t i = 0; i < config.gates.size(); ++i) {
    if (config.gates[i].outputs.empty())
      return Refuse(absl::StrCat("outputs of gate ", i + 1), "given, with their expected values");
  }
  if (config.source.path.empty() && !config.source.marker.empty())
    return Refuse("source.path", "given with source.marker");
  for (const auto& [pattern, replacement] : config.checkpoint.rename) {
    if (std::ranges::count(pattern, '*') == std::ranges::count(replacement, '*')) continue;
    return Refuse(absl::StrCat("the checkpoint.rename rule for ", Quote(pattern)),
                  "written with as many '*' on each side");
  }
  return absl::OkStatus();
}

void AdoptRules(const ModelConfig& config, const StatedRules& stated, const StoredFile& file,
                Policy& policy) {
  if (stated.gates) policy.gates = config.gates.empty() ? StoredFile() : file;
  if (stated.auto_rollback) policy.auto_rollback = config.auto_rollback;
  if (stated.source) policy.source = config.source;
  if (stated.max_versions) policy.retention.max_versions = config.retention.max_versions;
  if (stated.max_age) policy.retention.max_age_ms = config.retention.max_age_ms;
}

}  // namespace torchd
