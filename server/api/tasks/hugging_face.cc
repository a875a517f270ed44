// A POST to a model's own address, which is what huggingface_hub's InferenceClient sends for every
// task. The task is the one that the model was made for.
#include "server/api/tasks/translation.h"

namespace torchd::api {
namespace {

constexpr int64_t kTopImageLabels = 5;

Replier TranslateClassification(TaskRequest& request) {
  const nlohmann::json& parameters = JsonAt(request.json, "parameters");
  const nlohmann::json& inputs = JsonAt(request.json, "inputs");
  AllowOnly(request.json, {"inputs", "parameters"});
  AllowOnly(parameters, {"top_k", "function_to_apply", "truncate"});
  request.Use("classify");
  if (request.json.is_null()) {
    request.Add("image", std::move(request.bytes));
  } else {
    request.AddItems("inputs", inputs);
  }
  for (size_t i = 0;
       const nlohmann::json& each : inputs.is_array() ? inputs : nlohmann::json::array({inputs}))
    request.AddOption(each, "text_pair", ByIndex("text_pair", i++));
  const bool takes_images = request.Takes("image");
  request.Add("top_k", JsonOr(parameters, "top_k", takes_images ? kTopImageLabels : INT64_MAX));
  request.AddOption(parameters, "function_to_apply", "activation");
  request.AddOptions(parameters, {"truncate"});
  return [is_flat = takes_images && !inputs.is_array()](const TaskReply& reply) {
    const nlohmann::ordered_json all = LabelsAndScores(reply);
    return ToText(is_flat ? all[0] : all);
  };
}

Replier TranslateTagging(TaskRequest& request) {
  const nlohmann::json& parameters = JsonAt(request.json, "parameters");
  AllowOnly(request.json, {"inputs", "parameters"});
  AllowOnly(parameters, {"aggregation_strategy", "truncate"});
  request.AddItems("inputs", JsonAt(request.json, "inputs"));
  request.AddOption(parameters, "aggregation_strategy", "aggregation");
  request.AddOptions(parameters, {"truncate"});
  const char* const key =
      JsonAt(parameters, "aggregation_strategy") == "none" ? "entity" : "entity_group";
  return [key, is_list = request.json["inputs"].is_array()](const TaskReply& reply) {
    const std::span rows = reply.Elements<int64_t>("row");
    const std::span scores = reply.Elements<float>("score");
    const std::span starts = reply.Elements<int64_t>("start");
    const std::span ends = reply.Elements<int64_t>("end");
    const std::vector<std::string_view> labels = reply.Strings("label");
    const std::vector<std::string_view> words = reply.Strings("word");
    nlohmann::ordered_json all(reply.Elements<int64_t>("tokens").size(),
                               nlohmann::ordered_json::array());
    for (size_t i = 0; i < rows.size(); ++i) {
      all[rows[i]].push_back({{key, labels[i]},
                              {"score", scores[i]},
                              {"word", words[i]},
                              {"start", starts[i]},
                              {"end", ends[i]}});
    }
    return ToText(is_list ? all : all[0]);
  };
}

Replier TranslateInference(TaskRequest& request) {
  const std::string& method = request.UseMainTask().signature.method;
  if (method == "embed") return kTeiEmbed.translate(request);
  if (method == "tag") return TranslateTagging(request);
  if (method == "rerank" && !request.json.contains("inputs")) return kTeiRerank.translate(request);
  return TranslateClassification(request);
}

}  // namespace

const TaskRoute kHuggingFaceInference{TranslateInference, TeiError, TaskRoute::Body::kJsonOrImage};

}  // namespace torchd::api
