#include "server/grpc/describe.h"

#include "google/protobuf/util/time_util.h"

#include "core/format/text.h"
#include "proto/values.h"

namespace torchd {
namespace {

// These enums are in the same order as their messages', after the unspecified value.
template <typename Proto, typename Enum>
Proto Shifted(Enum value) {
  return static_cast<Proto>(static_cast<int>(value) + 1);
}
static_assert(static_cast<int>(ModelState::kUnloaded) + 1 == v1::MODEL_STATE_UNLOADED);
static_assert(static_cast<int>(ValueType::kAny) + 1 == v1::VALUE_TYPE_ANY);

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

v1::VersionState StateOf(int64_t number, const ModelStatus& status) {
  if (number == status.manifest.current()) return v1::VERSION_STATE_CURRENT;
  if (number == status.manifest.pending) return v1::VERSION_STATE_STAGED;
  return status.Resident(number) != nullptr ? v1::VERSION_STATE_WARM : v1::VERSION_STATE_STORED;
}

}  // namespace

v1::ModelInfo DescribeModel(const Model& model, const ModelStatus& status) {
  v1::ModelInfo info;
  info.set_name(model.name());
  info.set_state(Shifted<v1::ModelState>(status.state));
  info.set_current_version(status.manifest.current());
  info.set_held(status.manifest.held);
  info.set_problem(status.problem);
  return info;
}

v1::VersionInfo DescribeVersion(const VersionRecord& record, const ModelStatus& status) {
  v1::VersionInfo info;
  info.set_version(record.number);
  info.set_state(StateOf(record.number, status));
  if (!google::protobuf::util::TimeUtil::FromString(record.created, info.mutable_created()))
    info.clear_created();
  info.set_origin(record.origin);
  info.set_digest(record.digest());
  info.set_module_kind(record.module_kind);
  *info.mutable_module() = DescribeFile(record.module);
  for (const StoredFile& file : record.checkpoint) *info.add_checkpoint() = DescribeFile(file);
  info.mutable_metadata()->insert(record.metadata.begin(), record.metadata.end());
  info.mutable_notes()->Assign(record.fit.notes.begin(), record.fit.notes.end());
  return info;
}

v1::InspectModuleResponse DescribeModule(const ModuleReport& report, const ModelStatus& status) {
  v1::InspectModuleResponse info;
  *info.mutable_version() = DescribeVersion(report.record, status);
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
    if (report.kinds.contains(spec.name)) tensor.set_kind(report.kinds.at(spec.name));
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

}  // namespace torchd
