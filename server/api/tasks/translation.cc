#include "server/api/tasks/translation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/base/text.h"

namespace torchd::api {

const Task& TaskRequest::Use(std::string_view method) {
  if (const absl::Status found = version.interface.Find(method).status(); !found.ok())
    Reject(found.message());
  task_ = version.interface.TaskOf(method);
  if (task_ == nullptr)
    Reject("its method ", Quote(method), " is the module's own, and takes tensors");
  call_.method = method;
  return *task_;
}

const Task& TaskRequest::UseMainTask() {
  const Processing& processing = *version.interface.processing();
  if (processing.tasks.empty() || processing.tasks[0].signature.method == "tokenize")
    Reject("it takes no texts or images, because ", processing.WhyMissing());
  return Use(processing.tasks[0].signature.method);
}

bool TaskRequest::Takes(std::string_view list) const {
  return FindSpec(task_->signature.inputs, absl::StrCat(list, ".0")) != nullptr;
}

void TaskRequest::Add(std::string name, Value value) {
  call_.inputs.push_back({std::move(name), std::move(value)});
}

void TaskRequest::AddItems(std::string_view key, const nlohmann::json& given) {
  if (given.is_null() || given.empty()) Reject(Quote(key), " is missing or empty");
  const std::span members =
      given.is_array() ? given.get_ref<const nlohmann::json::array_t&>() : std::span(&given, 1);
  for (size_t i = 0; const nlohmann::json& member : members) {
    const bool is_image = member.is_object() ? !member.contains("text") : !Takes("text");
    const char* const list = is_image ? "image" : "text";
    const nlohmann::json& item = member.is_object() ? JsonAt(member, list) : member;
    if (!item.is_string() || (member.contains("text") && member.contains("image")))
      Reject(Quote(key),
             R"( must be a string, or a list of strings or of objects with "text" or "image")");
    Add(ByIndex(list, i++), item.get<std::string>());
  }
}

void TaskRequest::AddOptions(const nlohmann::json& object,
                             std::initializer_list<const char*> keys) {
  for (const char* key : keys) AddOption(object, key, key);
}

void TaskRequest::AddOption(const nlohmann::json& object, const char* key, std::string input) {
  const nlohmann::json& value = JsonAt(object, key);
  if (value.is_null()) return;
  if (value.is_structured()) Reject(Quote(key), " must be a single value");
  Add(std::move(input), value.is_boolean()          ? Value(value.get<bool>())
                        : value.is_number_integer() ? Value(value.get<int64_t>())
                        : value.is_number()         ? Value(value.get<double>())
                                                    : Value(value.get<std::string>()));
}

void AllowOnly(const nlohmann::json& object, const std::vector<std::string>& keys) {
  if (!object.is_object() && !object.is_null()) Reject("expected an object with ", QuoteList(keys));
  for (const auto& [key, value] : object.items()) {
    if (value.is_null() || std::ranges::count(keys, key) > 0) continue;
    Reject("torchd has no field ", Quote(key), " here", DidYouMean(key, keys),
           "; the fields are: ", QuoteList(keys, keys.size()));
  }
}

TaskReply::TaskReply(const std::string& model, std::string id, const PredictResponse& response)
    : model_(absl::StrCat(model, ":", response.version)),
      id_(std::move(id)),
      outputs_(response.outputs) {}

at::Tensor TaskReply::Tensor(std::string_view name) const {
  const auto found = std::ranges::find(outputs_, name, &NamedValue::name);
  return found != outputs_.end() ? *found->tensor() : at::Tensor();
}

std::vector<std::string_view> TaskReply::Strings(std::string_view list) const {
  std::vector<std::string_view> strings;
  const std::string start = absl::StrCat(list, ".");
  for (const NamedValue& output : outputs_) {
    if (output.name.starts_with(start)) strings.emplace_back(std::get<std::string>(output.value));
  }
  return strings;
}

int64_t TaskReply::TotalTokens() const {
  const std::span counts = Elements<int64_t>("tokens");
  return std::reduce(counts.begin(), counts.end());
}

std::vector<size_t> TaskReply::Ranking() const {
  const std::span scores = Elements<float>("score");
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return std::isnan(scores[i]) ? -INFINITY : scores[i]; });
  return order;
}

std::string ToText(const nlohmann::ordered_json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

nlohmann::ordered_json LabelsAndScores(const TaskReply& reply) {
  const std::vector<std::string_view> labels = reply.Strings("label");
  const std::span scores = reply.Elements<float>("score");
  const size_t width = reply.Tensor("score").size(1);
  nlohmann::ordered_json all;
  for (size_t i = 0; i < scores.size(); ++i)
    all[i / width].push_back({{"label", labels[i]}, {"score", scores[i]}});
  return all;
}

}  // namespace torchd::api
