// The routes of text-embeddings-inference (TEI).
#include "core/format/array_json.h"
#include "core/processing/feed.h"
#include "core/processing/tasks/arguments.h"
#include "core/tensor/convert.h"
#include "server/api/tasks/translation.h"

namespace torchd::api {
namespace {

Replier TranslateTeiEmbed(TaskRequest& request) {
  const nlohmann::json& json = request.json;
  AllowOnly(json, {"inputs", "normalize", "dimensions", "prompt_name", "truncate",
                   "truncation_direction", "encoding_format"});
  if (JsonOr<std::string>(json, "encoding_format", "float") != "float")
    Reject("'encoding_format' must be float here; /v1/embeddings has base64");
  request.Use("embed");
  if (json.is_null()) {
    request.Add("image", std::move(request.bytes));
  } else {
    request.AddItems("inputs", JsonAt(json, "inputs"));
  }
  request.Add("normalize", JsonOr(json, "normalize", true));
  request.AddOptions(json, {"dimensions", "prompt_name", "truncate", "truncation_direction"});
  return [](const TaskReply& reply) {
    std::string text;
    for (const at::Tensor& row : reply.Tensor("embedding").unbind()) {
      text += text.empty() ? '[' : ',';
      AppendAsJson(DType::kF32, BytesOf(row), text);
    }
    return text + ']';
  };
}

Replier TranslateTeiRerank(TaskRequest& request) {
  const nlohmann::json& json = request.json;
  AllowOnly(json, {"query", "texts", "raw_scores", "return_text", "prompt_name", "truncate",
                   "truncation_direction"});
  request.Use("rerank");
  if (!JsonAt(json, "texts").is_array()) Reject("'texts' must be a list of strings");
  request.AddItems("texts", json["texts"]);
  request.AddOptions(json, {"query", "prompt_name", "truncate", "truncation_direction"});
  request.Add("activation", std::string(JsonOr(json, "raw_scores", false) ? "none" : "sigmoid"));
  return [texts = JsonOr(json, "return_text", false) ? json["texts"]
                                                     : nlohmann::json()](const TaskReply& reply) {
    const std::span scores = reply.Elements<float>("score");
    nlohmann::ordered_json results;
    for (const size_t i : reply.Ranking()) {
      results.push_back({{"index", i}, {"score", scores[i]}});
      if (!texts.is_null()) results.back()["text"] = texts[i];
    }
    return ToText(results);
  };
}

// `inputs` is one text, one pair, or a list whose members are lists of one text or a pair.
Replier TranslateTeiPredict(TaskRequest& request) {
  const nlohmann::json& json = request.json;
  AllowOnly(json, {"inputs", "raw_scores", "truncate", "truncation_direction"});
  request.Use("classify");
  const nlohmann::json& inputs = JsonAt(json, "inputs");
  const bool is_batch = inputs.is_array() && !inputs.empty() && inputs[0].is_array();
  if (json.is_null()) request.Add("image", std::move(request.bytes));
  std::array<nlohmann::json, 2> columns;
  for (const nlohmann::json& row : is_batch ? inputs : nlohmann::json::array({inputs})) {
    if (row.is_array() && (row.empty() || row.size() > 2)) {
      Reject(R"('inputs' must be a text, a pair, or a list of lists of one or two texts, )",
             R"(such as [["a"], ["b"], ["c"]])");
    }
    columns[0].push_back(row.is_array() ? row[0] : row);
    if (row.is_array() && row.size() == 2) columns[1].push_back(row[1]);
  }
  if (!columns[1].empty() && columns[1].size() != columns[0].size())
    Reject("'inputs' has both single texts and pairs; send them in separate requests");
  if (!json.is_null()) request.AddItems("inputs", inputs.is_null() ? inputs : columns[0]);
  for (size_t i = 0; i < columns[1].size(); ++i)
    request.Add(ByIndex("text_pair", i),
                Within("inputs", [&] { return columns[1][i].get<std::string>(); }));
  request.AddOptions(json, {"truncate", "truncation_direction"});
  request.Add("top_k", int64_t{INT64_MAX});
  if (JsonOr(json, "raw_scores", false)) request.Add("activation", std::string("none"));
  return [is_batch](const TaskReply& reply) {
    const nlohmann::ordered_json all = LabelsAndScores(reply);
    return ToText(is_batch ? all : all[0]);
  };
}

std::string TeiTokens(const TaskReply& reply) {
  const std::span ids = reply.Elements<int64_t>("ids");
  const std::span starts = reply.Elements<int64_t>("start");
  const std::span ends = reply.Elements<int64_t>("end");
  const std::span special = reply.Elements<bool>("special");
  const std::vector<std::string_view> texts = reply.Strings("token");
  std::string json;
  for (size_t i = 0; const int64_t count : reply.Elements<int64_t>("tokens")) {
    json += json.empty() ? "[[" : ",[";
    for (const size_t first = i; i < first + count; ++i) {
      absl::StrAppend(&json, i > first ? "," : "", R"({"id":)", ids[i], R"(,"text":)",
                      JsonString(texts[i]));
      if (special[i]) {
        json += R"(,"special":true,"start":null,"stop":null})";
      } else {
        absl::StrAppend(&json, R"(,"special":false,"start":)", starts[i], R"(,"stop":)", ends[i],
                        "}");
      }
    }
    json += ']';
  }
  return json + ']';
}

Replier TranslateTeiTokenize(TaskRequest& request) {
  AllowOnly(request.json, {"inputs", "add_special_tokens", "prompt_name"});
  request.Use("tokenize");
  request.AddItems("inputs", JsonAt(request.json, "inputs"));
  request.AddOptions(request.json, {"add_special_tokens", "prompt_name"});
  request.Add("offsets", std::string("bytes"));
  return TeiTokens;
}

}  // namespace

HttpResponse TeiError(const absl::Status& error) {
  HttpResponse response = ErrorResponse(error);
  const char* type = response.status == 429   ? "Overloaded"
                     : response.status == 503 ? "Unhealthy"
                                              : "Validation";
  if (kModelFailed.IsOn(error) || response.status == 500) {
    response.status = 424;
    type = "Backend";
  } else if (response.status == 400) {
    response.status = 422;
  }
  response.body = ToText({{"error", error.message()}, {"error_type", type}});
  return response;
}

std::string TeiInfo(const Version& version) {
  const std::vector<Task>& tasks = version.interface.processing()->tasks;
  const std::string& method = tasks[0].signature.method;
  nlohmann::ordered_json details = nlohmann::ordered_json::object();
  for (const Task& task : tasks) {
    for (size_t i = 0; i < task.labels.size(); ++i) {
      details["id2label"][absl::StrCat(i)] = task.labels[i];
      details["label2id"][task.labels[i]] = i;
    }
  }
  const char* const type = method == "embed"    ? "embedding"
                           : method == "rerank" ? "reranker"
                                                : "classifier";
  nlohmann::ordered_json info = {{"model_id", version.model},
                                 {"model_version", version.record.number},
                                 {"model_dtype", "float32"},
                                 {"model_type", {{type, details}}},
                                 {"max_client_batch_size", kMaxItems},
                                 {"max_batch_tokens", version.config->batching.max_tokens},
                                 {"max_concurrent_requests", version.config->max_queue},
                                 {"auto_truncate", true},
                                 {"version", TORCHD_VERSION}};
  if (const auto& text = tasks[0].feed->text; text && text->framing.max_tokens != SIZE_MAX)
    info["max_input_length"] = text->framing.max_tokens;
  return ToText(info);
}

const TaskRoute kTeiEmbed{TranslateTeiEmbed, TeiError, TaskRoute::Body::kJsonOrImage};
const TaskRoute kTeiRerank{TranslateTeiRerank, TeiError};
const TaskRoute kTeiPredict{TranslateTeiPredict, TeiError, TaskRoute::Body::kJsonOrImage};
const TaskRoute kTeiTokenize{TranslateTeiTokenize, TeiError};

}  // namespace torchd::api
