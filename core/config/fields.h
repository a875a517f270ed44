// The table of config keys. The stored JSON, range checks, diffs, and the readers of torchd.yaml
// and of the ModelConfig message all follow from it. To add a key, add a member to its struct, a
// row here with kUnlessDefault, and a field of the same name to model.proto.
#pragma once

#include <cfloat>
#include <cmath>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "core/config/model_config.h"

namespace torchd::fields {

// The values that a number, a time in seconds, or each member of a list may have.
struct Range {
  std::string_view words;  // completes "KEY must be"; empty allows any value
  double min = 0;
  double max = HUGE_VAL;
};

inline constexpr Range kFromZero = {"at least 0"};
inline constexpr Range kFromOne = {"at least 1", 1};
inline constexpr Range kAnyTime = {"at least 0s"};
inline constexpr Range kSizes = {"made of sizes, and -1 for any size", -1};
inline constexpr Range kNotRows = {"at least 1, as dimension 0 holds the rows", 1};
inline constexpr Range kShare = {"between 0 and 1, such as 0.99 or 99%", 0, 1};
inline constexpr Range kRate = {"at least 0 and below 1, such as 0.05 or 5%", 0,
                                1 - (DBL_EPSILON / 2)};

// How a user writes the value, where the member's type does not say.
enum Form : uint8_t {
  kPlain,
  kBytes,         // a size such as 64MiB
  kMilliseconds,  // a time, which the member holds as a number of milliseconds
  kShape,         // whole numbers; an empty list is no shape
  kAnyCase,       // text that is turned to lower case
  kParents,       // a map of lists, each of which may also be written {parents: LIST}
  kSwitch,        // a section that is on if present; it also takes true and false
  kShorthand,     // a section for which a single value stands for the first key
  kNotAKey,       // only config.pbtxt sets the member
};

// When the stored JSON has the key. A config's digest must not change from release to release.
// kAsText is always, and in a string, since JSON has no infinity or NaN.
enum Stored : uint8_t { kAlways, kUnlessDefault, kAsText, kNever };

struct Traits {
  Range range;
  Form form = kPlain;
  Stored stored = kAlways;
  bool StatedRules::* states = nullptr;  // the policy rule that a config with this key states
  const char* role = "";                 // what errors call a sample's or a gate's values
};

template <typename Struct, typename Value>
struct Field : Traits {
  // Each of `traits` sets the member of Traits that has its type.
  template <typename... Trait>
  constexpr Field(std::string_view key, Value Struct::* member, Trait... traits)
      : key(key), member(member) {
    ((std::get<Trait&>(std::tie(range, form, stored, states, role)) = traits), ...);
  }

  std::string_view key;
  Value Struct::* member;
};

// clang-format off
template <typename Struct> inline constexpr std::tuple<> kOf;

template <> inline constexpr auto kOf<ModelConfig> = std::tuple{
    Field("method", &ModelConfig::method),
    Field("inputs", &ModelConfig::inputs),
    Field("outputs", &ModelConfig::outputs),
    Field("samples", &ModelConfig::samples, "sample input"),
    Field("batching", &ModelConfig::batching, kSwitch, &StatedRules::batching),
    Field("max_queue", &ModelConfig::max_queue, kFromOne),
    Field("keep_warm", &ModelConfig::keep_warm, kFromZero),
    Field("checkpoint", &ModelConfig::checkpoint),
    Field("max_streams", &ModelConfig::max_streams, kFromZero),
    Field("device", &ModelConfig::device, kAnyCase),
    Field("kinds", &ModelConfig::kinds, kParents),
    Field("gates", &ModelConfig::gates, &StatedRules::gates),
    Field("auto_rollback", &ModelConfig::auto_rollback, kSwitch, &StatedRules::auto_rollback),
    Field("retention", &ModelConfig::retention),
    Field("source", &ModelConfig::source, kShorthand, &StatedRules::source),
    Field("max_request_size", &ModelConfig::max_request_size, kFromZero, kBytes, kUnlessDefault),
    Field("optimize", &ModelConfig::optimize),
    Field("precision", &ModelConfig::precision),
    Field("accuracy", &ModelConfig::accuracy, kUnlessDefault),
    Field("max_workers", &ModelConfig::max_workers, kFromZero),
    Field("max_run_memory", &ModelConfig::max_run_memory, kFromZero, kBytes, kUnlessDefault),
    Field("max_run_time", &ModelConfig::max_run_time, kAnyTime, kUnlessDefault),
    Field("allow_train_mode", &ModelConfig::allow_train_mode, kUnlessDefault),
    Field("allow_unchecked_inputs", &ModelConfig::allow_unchecked_inputs, kUnlessDefault),
    Field("no_gates", &ModelConfig::no_gates, kNever),
    Field("declared", &ModelConfig::declared, kNotAKey, kUnlessDefault)};

template <> inline constexpr auto kOf<InputConfig> = std::tuple{
    Field("rename", &InputConfig::rename),
    Field("dtype", &InputConfig::dtype, kUnlessDefault),
    Field("shape", &InputConfig::shape, kSizes, kShape, kUnlessDefault),
    Field("kind", &InputConfig::kind),
    Field("pad", &InputConfig::pad, kSwitch, kUnlessDefault)};

template <> inline constexpr auto kOf<Pad> = std::tuple{
    Field("dim", &Pad::dim, kNotRows),
    Field("value", &Pad::value, kAsText)};

template <> inline constexpr auto kOf<OutputConfig> = std::tuple{
    Field("rename", &OutputConfig::rename),
    Field("kind", &OutputConfig::kind),
    Field("trim", &OutputConfig::trim, kNotRows, kUnlessDefault)};

template <> inline constexpr auto kOf<BatchingConfig> = std::tuple{
    Field("max_size", &BatchingConfig::max_size, kFromZero),
    Field("max_wait", &BatchingConfig::max_wait, Range{"between 0s and 10s", 0, 10}),
    Field("max_tokens", &BatchingConfig::max_tokens, kFromOne, kUnlessDefault)};

template <> inline constexpr auto kOf<AccuracyConfig> = std::tuple{
    Field("min_cosine", &AccuracyConfig::min_cosine, kShare),
    Field("min_top_classes", &AccuracyConfig::min_top_classes, kShare, kUnlessDefault)};

template <> inline constexpr auto kOf<FitOptions> = std::tuple{
    Field("optional", &FitOptions::optional),
    Field("allow_non_finite", &FitOptions::allow_non_finite),
    Field("tied", &FitOptions::tied),
    Field("rename", &FitOptions::rename),
    Field("resizable", &FitOptions::resizable),
    Field("allow_narrowing", &FitOptions::allow_narrowing),
    Field("adapter_is_unmerged", &FitOptions::adapter_is_unmerged, kUnlessDefault),
    Field("key", &FitOptions::key)};

template <> inline constexpr auto kOf<Gate> = std::tuple{
    Field("name", &Gate::name),
    Field("method", &Gate::method, kUnlessDefault),
    Field("inputs", &Gate::inputs, "gate input"),
    Field("outputs", &Gate::outputs, "gate output"),
    Field("tolerance", &Gate::tolerance, kFromZero),
    Field("relative_tolerance", &Gate::relative_tolerance, kFromZero)};

template <> inline constexpr auto kOf<AutoRollbackConfig> = std::tuple{
    Field("max_failure_rate", &AutoRollbackConfig::max_failure_rate, kRate),
    Field("min_requests", &AutoRollbackConfig::min_requests, kFromOne),
    Field("period", &AutoRollbackConfig::period, kAnyTime),
    Field("enabled", &AutoRollbackConfig::enabled)};

template <> inline constexpr auto kOf<Retention> = std::tuple{
    Field("max_versions", &Retention::max_versions, kFromZero, &StatedRules::max_versions),
    Field("max_age", &Retention::max_age_ms, kAnyTime, kMilliseconds, &StatedRules::max_age)};

template <> inline constexpr auto kOf<SourceConfig> = std::tuple{
    Field("path", &SourceConfig::path),
    Field("marker", &SourceConfig::marker)};

template <> inline constexpr auto kOf<DeclaredValues> = std::tuple{
    Field("max_batch_size", &DeclaredValues::max_batch_size),
    Field("allows_timeouts", &DeclaredValues::allows_timeouts),
    Field("default_priority_level", &DeclaredValues::default_priority_level),
    Field("inputs", &DeclaredValues::inputs),
    Field("outputs", &DeclaredValues::outputs)};

template <> inline constexpr auto kOf<DeclaredValue> = std::tuple{
    Field("name", &DeclaredValue::name),
    Field("dtype", &DeclaredValue::dtype, kUnlessDefault),
    Field("shape", &DeclaredValue::shape),
    Field("module_shape", &DeclaredValue::module_shape, kUnlessDefault),
    Field("optional", &DeclaredValue::optional),
    Field("format", &DeclaredValue::format),
    Field("labels", &DeclaredValue::labels)};

// A member is one of these, or else a single value.
template <typename T> concept Section = std::tuple_size_v<decltype(kOf<T>)> > 0;
template <typename T> concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T> concept List = std::is_same_v<T, std::vector<typename T::value_type>>;
template <typename T> concept Map = requires { typename T::mapped_type; };
// clang-format on

// Calls `visit(field, value)` for each row of the section's table. The section may be const.
template <typename Struct, typename Visit>
void ForEach(Struct& section, Visit visit) {
  const auto visit_row = [&]<typename Owner, typename Value>(const Field<Owner, Value>& field) {
    if constexpr (std::is_same_v<Value, int64_t>) {
      if (field.form == kMilliseconds) {
        absl::Duration time = absl::Milliseconds(section.*field.member);
        visit(field, time);
        if constexpr (!std::is_const_v<Struct>) section.*field.member = ToInt64Milliseconds(time);
        return;
      }
    }
    visit(field, section.*field.member);
  };
  std::apply([&](auto&... rows) { (visit_row(rows), ...); }, kOf<std::remove_const_t<Struct>>);
}

}  // namespace torchd::fields
