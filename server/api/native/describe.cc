#include "server/api/native/describe.h"

#include <algorithm>

#include "google/protobuf/util/time_util.h"

#include "core/base/text.h"
#include "proto/values.h"

namespace torchd {
namespace {

using google::protobuf::util::TimeUtil;

// These enums are in the same order as their messages', after the unspecified value.
template <typename Proto, typename Enum>
Proto Shifted(Enum value) {
  return static_cast<Proto>(static_cast<int>(value) + 1);
}
static_assert(static_cast<int>(ModelState::kUnloaded) + 1 == v1::MODEL_STATE_UNLOADED);
static_assert(static_cast<int>(ValueType::kAny) + 1 == v1::VALUE_TYPE_ANY);
static_assert(static_cast<int>(VersionRole::kShadow) + 1 == v1::VERSION_STATE_SHADOW);

v1::FileInfo DescribeFile(const StoredFile& file) {
  v1::FileInfo info;
  info.set_name(file.name);
  info.set_size(static_cast<int64_t>(file.size));
  info.set_sha256(file.sha256);
  return info;
}

v1::TensorType DescribeType(const TensorType& type) {
  v1::TensorType info;
  info.set_dtype(ToProto(type.dtype));
  info.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
  return info;
}

v1::ValueInfo DescribeValue(const ValueSpec& spec) {
  v1::ValueInfo info;
  info.set_name(spec.name);
  info.set_type(Shifted<v1::ValueType>(spec.type));
  info.set_optional(spec.optional);
  if (spec.dtype) info.set_dtype(ToProto(*spec.dtype));
  if (spec.shape) info.mutable_shape()->Assign(spec.shape->begin(), spec.shape->end());
  if (spec.example) *info.mutable_example() = DescribeType(*spec.example);
  info.set_kind(spec.kind);
  return info;
}

v1::Share DescribeShare(const Share& share) {
  v1::Share info;
  info.set_version(share.version);
  info.set_percent(share.percent);
  return info;
}

google::protobuf::Timestamp DescribeTime(const std::string& text) {
  google::protobuf::Timestamp time;
  return TimeUtil::FromString(text, &time) ? time : google::protobuf::Timestamp();
}

v1::VersionDiff::Text DescribeText(const TextChange& change) {
  v1::VersionDiff::Text info;
  info.set_key(change.key);
  if (change.before) info.set_before(*change.before);
  if (change.after) info.set_after(*change.after);
  return info;
}

}  // namespace

v1::ModelInfo DescribeModel(const Model& model, const ModelStatus& status) {
  v1::ModelInfo info;
  info.set_name(model.name());
  info.set_state(Shifted<v1::ModelState>(status.state));
  info.set_current_version(status.manifest.current());
  info.set_held(status.manifest.held);
  info.set_problem(status.Trouble());
  for (std::string& checkpoint : model.passed_over.Get())
    info.add_passed_over(std::move(checkpoint));
  const Manifest& manifest = status.manifest;
  info.mutable_labels()->insert(manifest.labels.begin(), manifest.labels.end());
  if (manifest.canary.version != 0) *info.mutable_canary() = DescribeShare(manifest.canary);
  if (manifest.shadow.version != 0) *info.mutable_shadow() = DescribeShare(manifest.shadow);
  return info;
}

v1::VersionInfo DescribeVersion(const Model& model, const VersionRecord& stored,
                                const ModelStatus& status) {
  const VersionRecord record =
      model.files().WithSha256(stored, status.manifest, /*may_read=*/false);
  v1::VersionInfo info;
  info.set_version(record.number);
  info.set_state(Shifted<v1::VersionState>(status.RoleOf(record.number)));
  *info.mutable_created() = DescribeTime(record.created);
  *info.mutable_weights_time() = DescribeTime(record.weights_time);
  info.set_message(record.message);
  info.set_origin(record.origin);
  info.set_digest(record.digest());
  info.set_module_kind(record.module_kind);
  *info.mutable_module() = DescribeFile(record.module);
  for (const StoredFile& file : record.weight_files()) *info.add_checkpoint() = DescribeFile(file);
  for (const StoredFile& file : record.assets) *info.add_assets() = DescribeFile(file);
  info.set_is_adapter(!record.adapter.empty());
  info.set_base_version(record.base);
  info.mutable_metadata()->insert(record.metadata.begin(), record.metadata.end());
  info.mutable_notes()->Assign(record.fit.notes.begin(), record.fit.notes.end());
  for (const auto& [label, number] : status.manifest.labels) {
    if (number == record.number) info.add_labels(label);
  }
  if (const std::shared_ptr<LiveVersion> version = status.Resident(record.number)) {
    info.set_requests(version->totals.ran);
    info.set_errors(version->totals.errors);
    info.set_non_finite(version->totals.non_finite);
    info.set_on_trial(version->trial.active());
  }
  return info;
}

v1::InspectModuleResponse DescribeModule(const Model& model, const ModuleReport& report) {
  v1::InspectModuleResponse info;
  *info.mutable_version() = DescribeVersion(model, report.record, *model.status());
  for (const auto& [path, type] : report.inspection.parts) {
    v1::InspectModuleResponse::Part& part = *info.add_tree();
    part.set_path(Printable(path));
    part.set_type(Printable(type));
  }
  for (const TensorSpec& spec : report.tensors) {
    v1::InspectModuleResponse::StateTensor& tensor = *info.add_tensors();
    tensor.set_name(Printable(spec.name));
    *tensor.mutable_type() = DescribeType(spec.type);
    tensor.set_is_parameter(spec.is_parameter);
    for (const std::string& other : spec.filled_by) tensor.add_tied_to(Printable(other));
    if (report.record.kinds.contains(spec.name)) tensor.set_kind(report.record.kinds.at(spec.name));
  }
  for (const auto& [name, schema, graph] : report.inspection.methods) {
    v1::InspectModuleResponse::Method& method = *info.add_methods();
    method.set_name(name);
    method.set_schema(Printable(schema));
    method.set_graph(graph);
  }
  return info;
}

v1::MethodInfo DescribeMethod(const Signature& signature) {
  v1::MethodInfo info;
  info.set_name(signature.method);
  for (const ValueSpec& spec : signature.inputs) *info.add_inputs() = DescribeValue(spec);
  for (const ValueSpec& spec : signature.outputs) *info.add_outputs() = DescribeValue(spec);
  info.set_problem(signature.unsupported_reason);
  return info;
}

v1::Change DescribeChange(std::string_view model, const ChangeResult& result) {
  v1::Change change;
  change.set_model(model);
  change.set_version(result.version);
  change.set_previous_version(result.previous);
  change.set_generation(result.generation);
  change.set_staged(result.staged);
  change.set_replayed(result.replayed);
  change.mutable_notes()->Assign(result.notes.begin(), result.notes.end());
  if (result.diff) *change.mutable_diff() = DescribeDiff(*result.diff);
  return change;
}

v1::VersionDiff DescribeDiff(const VersionDiff& diff) {
  v1::VersionDiff info;
  info.set_before(diff.before);
  info.set_after(diff.after);
  info.set_module_changed(diff.module_changed);
  for (const TextChange& change : diff.config) *info.add_config() = DescribeText(change);
  for (const TextChange& change : diff.metadata) *info.add_metadata() = DescribeText(change);
  for (const TextChange& change : diff.assets) *info.add_assets() = DescribeText(change);
  for (const TensorChange& change : diff.weights.tensors) {
    v1::VersionDiff::Tensor& tensor = *info.add_tensors();
    tensor.set_name(Printable(change.name));
    if (change.before) *tensor.mutable_before() = DescribeType(*change.before);
    if (change.after) *tensor.mutable_after() = DescribeType(*change.after);
    tensor.set_changed_values(change.distance.differing());
    tensor.set_largest_change(change.distance.largest());
    tensor.set_relative_change(change.distance.relative());
  }
  info.set_unchanged_tensors(diff.weights.unchanged);
  info.set_problem(diff.weights_problem);
  return info;
}

v1::ShadowReport DescribeShadow(const ShadowReport& report) {
  v1::ShadowReport info;
  info.set_compared(report.count(ShadowResult::kCompared));
  info.set_mismatched(report.count(ShadowResult::kMismatched));
  info.set_errors(report.count(ShadowResult::kFailed));
  info.set_dropped(report.count(ShadowResult::kDropped));
  info.set_last_error(Printable(report.last_error));
  const int64_t answered = std::max<int64_t>(info.compared() + info.mismatched(), 1);
  const auto mean = [&](absl::Duration total) {
    return TimeUtil::NanosecondsToDuration(absl::ToInt64Nanoseconds(total / answered));
  };
  *info.mutable_latency() = mean(report.run_time);
  *info.mutable_live_latency() = mean(report.live_run_time);
  info.set_largest_change(report.largest_change);
  info.set_mean_relative_change(report.total_relative_change /
                                static_cast<double>(std::max<int64_t>(info.compared(), 1)));
  info.set_largest_relative_change(report.largest_relative_change);
  return info;
}

v1::Event DescribeEvent(const Event& event) {
  v1::Event info;
  info.set_model(event.model);
  *info.mutable_time() = DescribeTime(event.time);
  info.set_action(event.action);
  info.set_version(event.version);
  info.set_current_version(event.current);
  info.set_detail(IsUtf8(event.detail) ? event.detail : Printable(event.detail));
  info.set_message(event.message);
  info.set_request_id(event.request_id);
  info.set_author(event.author);
  return info;
}

}  // namespace torchd
