#include "server/triton/config.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "re2/re2.h"

#include "core/base/text.h"
#include "proto/datatypes.h"
#include "server/triton/settings.h"

namespace torchd {
namespace {

constexpr uint64_t kMaxDelayMicros = 10'000'000;

class FirstSyntaxError final : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, int /*column*/, std::string_view message) override {
    status.Update(InvalidArgument("line ", line + 1, ": ", Reword(message)));
  }

  absl::Status status;

 private:
  static std::string Reword(std::string_view message) {
    std::string type_name;
    std::string key;
    const google::protobuf::Descriptor* type = nullptr;
    if (RE2::PartialMatch(message, R"re("(\S+)" has no field named "(.*)")re", &type_name, &key))
      type = google::protobuf::DescriptorPool::generated_pool()->FindMessageTypeByName(type_name);
    if (type == nullptr) return Printable(message);
    std::vector<std::string> keys;
    keys.reserve(type->field_count());
    for (int i = 0; i < type->field_count(); ++i) keys.emplace_back(type->field(i)->name());
    return absl::StrCat("unknown key ", Quote(key), DidYouMean(key, keys));
  }
};

absl::StatusOr<inference::ModelConfig> ParseText(std::string_view text) {
  FirstSyntaxError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  parser.SetRecursionLimit(32);
  inference::ModelConfig config;
  if (parser.ParseFromString(absl::StripPrefix(text, "\xef\xbb\xbf"), &config)) return config;
  return error.status.ok() ? InvalidArgument("it cannot be parsed") : error.status;
}

absl::StatusOr<Shape> ShapeOf(const google::protobuf::RepeatedField<int64_t>& dims, bool batched) {
  Shape shape(dims.begin(), dims.end());
  if (std::ranges::any_of(shape, [](int64_t size) { return size < -1; }))
    return InvalidArgument("its dims must be sizes, or -1 for any size");
  if (batched) shape.insert(shape.begin(), -1);
  return shape;
}

template <typename Tensor>
absl::StatusOr<DeclaredValue> Declare(const Tensor& tensor, bool batched) {
  DeclaredValue value{.name = std::string(tensor.name())};
  if (value.name.empty() || absl::StrContains(value.name, '*'))
    return InvalidArgument("it needs a name, without '*'");
  if (!IsUtf8(value.name)) return InvalidArgument("its name is not UTF-8");
  ABSL_ASSIGN_OR_RETURN(value.dtype, FromDataType(tensor.data_type()));
  ABSL_ASSIGN_OR_RETURN(value.shape, ShapeOf(tensor.dims(), batched));
  if (!tensor.has_reshape()) return value;
  ABSL_ASSIGN_OR_RETURN(const Shape reshaped, ShapeOf(tensor.reshape().shape(), batched));
  const auto size = [](const Shape& shape) {
    return std::pair(std::ranges::count(shape, -1),
                     std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<double>()));
  };
  if (size(reshaped) != size(value.shape))
    return InvalidArgument("its dims and its reshape hold different numbers of elements");
  value.module_shape = reshaped;
  return value;
}

absl::StatusOr<std::vector<std::string>> ReadLabels(const std::string& name, FileReader read_file) {
  ABSL_RETURN_IF_ERROR(CheckRelativeName(name));
  ABSL_ASSIGN_OR_RETURN(const std::string text, read_file(name));
  if (!IsUtf8(text)) return InvalidArgument(Quote(name) + " is not UTF-8; save it as that");
  std::vector<std::string> labels;
  for (const std::string_view line :
       absl::StrSplit(absl::StripSuffix(absl::StripPrefix(text, "\xef\xbb\xbf"), "\n"), '\n'))
    labels.emplace_back(absl::StripSuffix(line, "\r"));
  return labels;
}

absl::Status AddDeclared(std::string_view what, std::string_view name,
                         absl::StatusOr<DeclaredValue> value, std::vector<DeclaredValue>& values) {
  if (value.ok() && std::ranges::count(values, name, &DeclaredValue::name) > 0)
    value = InvalidArgument("it is listed twice");
  ABSL_RETURN_IF_ERROR(Annotate(value.status(), absl::StrCat(what, " ", Quote(name))));
  values.push_back(*std::move(value));
  return absl::OkStatus();
}

absl::StatusOr<DeclaredValues> DeclaredIn(const inference::ModelConfig& config,
                                          FileReader read_file) {
  if (config.max_batch_size() < 0) return InvalidArgument("max_batch_size must be at least 0");
  DeclaredValues declared{.max_batch_size = config.max_batch_size()};
  declared.allows_timeouts =
      config.dynamic_batching().default_queue_policy().allow_timeout_override();
  if (config.dynamic_batching().priority_levels() > 0) {
    declared.default_priority_level = static_cast<int64_t>(
        std::clamp<uint64_t>(config.dynamic_batching().default_priority_level(), 1, INT32_MAX));
  }
  const bool batched = declared.max_batch_size > 0;
  for (const inference::ModelInput& input : config.input()) {
    ABSL_RETURN_IF_ERROR(
        AddDeclared("input", input.name(), Declare(input, batched), declared.inputs));
    declared.inputs.back().optional = input.optional();
    if (input.format() != inference::ModelInput::FORMAT_NONE)
      declared.inputs.back().format = inference::ModelInput::Format_Name(input.format());
  }
  for (const inference::ModelOutput& output : config.output()) {
    ABSL_RETURN_IF_ERROR(
        AddDeclared("output", output.name(), Declare(output, batched), declared.outputs));
    if (output.label_filename().empty()) continue;
    auto labels = ReadLabels(std::string(output.label_filename()), read_file);
    ABSL_RETURN_IF_ERROR(Annotate(labels.status(), "label_filename"));
    declared.outputs.back().labels = *std::move(labels);
  }
  return declared;
}

void ReadBatching(const inference::ModelConfig& config, TritonConfig& result) {
  if (!config.has_dynamic_batching()) return;
  const inference::ModelDynamicBatching& given = config.dynamic_batching();
  if (given.default_queue_policy().max_queue_size() > 0)
    result.base.max_queue = given.default_queue_policy().max_queue_size();
  if (config.max_batch_size() < 2) return;
  const uint64_t delay = given.max_queue_delay_microseconds();
  if (delay > kMaxDelayMicros)
    result.ignored.emplace_back("max_queue_delay_microseconds is cut to 10 s");
  result.base.batching = {config.max_batch_size(),
                          absl::Microseconds(std::min(delay, kMaxDelayMicros))};
}

}  // namespace

absl::StatusOr<TritonConfig> ParseTritonConfig(std::string_view text, std::string_view model,
                                               FileReader read_file) {
  ABSL_ASSIGN_OR_RETURN(const inference::ModelConfig config, ParseText(text));
  if (const std::vector<std::string> blockers = Blockers(config); !blockers.empty())
    return FailedPrecondition("torchd cannot serve this:\n  ", absl::StrJoin(blockers, "\n  "));
  TritonConfig result{.policy = config.version_policy(),
                      .module_file = std::string(config.default_model_filename()),
                      .ignored = IgnoredSettings(config)};
  if (!config.name().empty() && config.name() != model) {
    result.ignored.push_back(
        absl::StrCat("the name ", Quote(config.name()), " is ignored; the folder names the model"));
  }
  if (!result.module_file.empty()) {
    ABSL_RETURN_IF_ERROR(Annotate(CheckRelativeName(result.module_file), "default_model_filename"));
  }
  ABSL_ASSIGN_OR_RETURN(result.base.declared, DeclaredIn(config, read_file));
  // The version policy says which earlier versions answer.
  result.base.keep_warm = 0;
  ReadBatching(config, result);
  return result;
}

}  // namespace torchd
