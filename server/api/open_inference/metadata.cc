#include "server/api/open_inference/metadata.h"

#include <algorithm>
#include <climits>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"

#include "core/base/text.h"
#include "core/loading/module_kinds.h"
#include "core/version/positions.h"
#include "proto/datatypes.h"
#include "server/api/open_inference/tensors.h"

namespace torchd::oip {
namespace {

struct Described {
  std::string name;
  std::string_view datatype;
  Shape shape = {-1};
  bool optional = false;
  std::string format;
};

struct Layout {
  std::vector<Described> inputs;
  std::vector<Described> outputs;
  int64_t max_batch_size = 0;  // if above 0, every shape starts with -1
};

std::vector<Described> AsDeclared(const std::vector<DeclaredValue>& values,
                                  const std::vector<ValueSpec>& specs) {
  std::vector<Described> described;
  for (size_t i = 0; i < values.size(); ++i) {
    // The signature has any new name that a torchd.yaml gives.
    const std::string& name = specs[i].name.ends_with(".*") ? values[i].name : specs[i].name;
    described.push_back({name, DatatypeName(values[i].dtype), values[i].shape, values[i].optional,
                         values[i].format});
  }
  return described;
}

// The examples' sizes for the dimensions of the inputs that may vary.
struct Varying {
  std::set<int64_t> first;
  std::set<int64_t> later;
};

// Examples show sizes that work, but not which sizes may vary. Guesses that an input's first
// dimension varies, and so does an output dimension whose example size equals a varying input's.
Shape LikelyShape(const ValueSpec& spec, bool is_input, bool batches, Varying& varying) {
  Shape shape = spec.shape.value_or(
      spec.usual_shape.value_or(spec.example ? spec.example->shape : Shape{-1}));
  if (!spec.shape && is_input && !shape.empty() && (batches || shape.size() > 1)) shape[0] = -1;
  if (!spec.example || spec.example->shape.size() != shape.size()) return shape;
  bool has_rows = false;
  for (size_t i = 0; i < shape.size(); ++i) {
    const int64_t size = spec.example->shape[i];
    if (is_input && shape[i] == -1) (i == 0 ? varying.first : varying.later).insert(size);
    if (is_input || spec.shape) continue;
    const bool counts_rows = varying.first.contains(size) && !std::exchange(has_rows, true);
    if (counts_rows || varying.later.contains(size)) shape[i] = -1;
  }
  return shape;
}

std::vector<Described> AsSpecified(const std::vector<ValueSpec>& specs, bool are_inputs,
                                   bool batches, Varying& varying) {
  std::vector<Described> described;
  for (const ValueSpec& spec : specs) {
    if (spec.type == ValueType::kNone) continue;
    Described value{.name = spec.name, .optional = spec.optional};
    if (spec.type == ValueType::kTensor || spec.type == ValueType::kAny) {
      if (spec.example) value.datatype = DatatypeName(spec.example->dtype);
      if (spec.dtype) value.datatype = DatatypeName(spec.dtype);
      value.shape = LikelyShape(spec, are_inputs, batches, varying);
    } else {
      const std::string list = spec.name.substr(0, spec.name.rfind(".*"));
      const bool is_list = FindScalarList(specs, list) == &spec;
      if (is_list) value.name = list;
      value.datatype = DatatypeName(DTypeOfScalars(spec.type));
      value.shape = {is_list ? -1 : 1};
    }
    // Leave a pattern out once examples have named its members. Always leave out an output pattern,
    // as tools ask for each listed output by name.
    const bool has_members = std::ranges::any_of(specs, [&](const ValueSpec& other) {
      return &other != &spec && MatchesPattern(value.name, other.name);
    });
    if (!has_members && (are_inputs || !absl::StrContains(value.name, '*')))
      described.push_back(std::move(value));
  }
  return described;
}

Layout LayoutOf(const LiveVersion& live) {
  const Version& version = live.version;
  const Signature& signature = version.interface.signatures()[0];
  const DeclaredValues& declared = version.config->declared;
  const bool batches = live.batching->AnyPossible();
  Varying varying;
  Layout layout;
  layout.inputs = AsSpecified(signature.inputs, true, batches, varying);
  layout.outputs = AsSpecified(signature.outputs, false, batches, varying);
  if (!declared.inputs.empty()) layout.inputs = AsDeclared(declared.inputs, signature.inputs);
  if (!declared.outputs.empty()) layout.outputs = AsDeclared(declared.outputs, signature.outputs);
  const auto has_rows = [](const Described& value) {
    return !value.shape.empty() && value.shape[0] == -1;
  };
  if (std::ranges::all_of(layout.inputs, has_rows) &&
      std::ranges::all_of(layout.outputs, has_rows)) {
    layout.max_batch_size = !declared.inputs.empty() ? declared.max_batch_size
                            : batches                ? version.config->batching.max_size
                                                     : 0;
  }
  return layout;
}

std::string_view PlatformOf(const Version& version) {
  return version.record.module_kind == kAotInductor ? "torch_aoti" : "pytorch_libtorch";
}

}  // namespace

inference::ModelMetadataResponse MetadataOf(const LiveVersion& live) {
  const Version& version = live.version;
  inference::ModelMetadataResponse metadata;
  metadata.set_name(version.model);
  metadata.set_platform(PlatformOf(version));
  const auto fill = [](const Described& value, auto& tensor) {
    tensor.set_name(value.name);
    tensor.set_datatype(value.datatype);
    tensor.mutable_shape()->Assign(value.shape.begin(), value.shape.end());
  };
  const Layout layout = LayoutOf(live);
  for (const Described& input : layout.inputs) fill(input, *metadata.add_inputs());
  for (const Described& output : layout.outputs) fill(output, *metadata.add_outputs());
  return metadata;
}

inference::ModelConfig ConfigOf(const LiveVersion& live) {
  const Version& version = live.version;
  const Layout layout = LayoutOf(live);
  inference::ModelConfig config;
  config.set_name(version.model);
  config.set_platform(PlatformOf(version));
  config.set_backend("pytorch");
  config.set_max_batch_size(
      static_cast<int32_t>(std::min<int64_t>(layout.max_batch_size, INT_MAX)));
  const auto fill = [&](const Described& value, auto& tensor) {
    tensor.set_name(value.name);
    tensor.set_data_type(ToDataType(value.datatype));
    tensor.mutable_dims()->Assign(value.shape.begin() + (layout.max_batch_size > 0 ? 1 : 0),
                                  value.shape.end());
  };
  for (const Described& value : layout.inputs) {
    inference::ModelInput& input = *config.add_input();
    fill(value, input);
    input.set_optional(value.optional);
    if (auto format = input.format(); inference::ModelInput::Format_Parse(value.format, &format))
      input.set_format(format);
  }
  for (const Described& value : layout.outputs) fill(value, *config.add_output());
  inference::ModelInstanceGroup& group = *config.add_instance_group();
  group.set_name(config.name());
  group.set_count(static_cast<int32_t>(live.replicas->size()));
  group.set_kind(version.config->device == "cpu" ? inference::ModelInstanceGroup::KIND_CPU
                                                 : inference::ModelInstanceGroup::KIND_GPU);
  if (layout.max_batch_size > 0 && live.batching->AnyPossible()) {
    config.mutable_dynamic_batching()->set_max_queue_delay_microseconds(
        absl::ToInt64Microseconds(version.config->batching.max_wait));
  }
  return config;
}

}  // namespace torchd::oip
