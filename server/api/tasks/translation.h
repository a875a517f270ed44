// Between the JSON of another server's API and a request to one of torchd's tasks.
#pragma once

#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/json.h"
#include "core/dispatch/call.h"
#include "core/processing/assets.h"
#include "core/processing/task.h"
#include "core/version/version.h"
#include "server/http/exchange.h"

namespace torchd::api {

// A request's body, and the call that is being made from it. Its methods may throw.
class TaskRequest {
 public:
  // `json` is null for a body that is not JSON, which is then in `bytes`.
  TaskRequest(nlohmann::json json, std::string bytes, const Version& version, PredictRequest& call)
      : json(std::move(json)), bytes(std::move(bytes)), version(version), call_(call) {}

  // Chooses the call's method.
  const Task& Use(std::string_view method);
  // Chooses the task that the model was made for.
  const Task& UseMainTask();
  bool Takes(std::string_view list) const;

  void Add(std::string name, Value value);
  // `given` is a string, or a list of strings or of objects with "text" or "image". Strings are
  // texts, unless the task takes only images. `key` is for errors.
  void AddItems(std::string_view key, const nlohmann::json& given);
  // Passes on each of the object's keys that is given, as an input of the same name.
  void AddOptions(const nlohmann::json& object, std::initializer_list<const char*> keys);
  void AddOption(const nlohmann::json& object, const char* key, std::string input);

  const nlohmann::json json;
  std::string bytes;
  const Version& version;

 private:
  PredictRequest& call_;
  const Task* task_ = nullptr;
};

// Throws if the object has another key, since ignoring one might change the answer.
void AllowOnly(const nlohmann::json& object, const std::vector<std::string>& keys);

// A task's outputs. Its methods may throw.
class TaskReply {
 public:
  TaskReply(const std::string& model, std::string id, const PredictResponse& response);

  // "NAME:VERSION"
  const std::string& model() const { return model_; }
  const std::string& id() const { return id_; }

  // Undefined if there is no such output.
  at::Tensor Tensor(std::string_view name) const;
  template <typename Element>
  std::span<const Element> Elements(std::string_view name) const {
    const at::Tensor tensor = Tensor(name);
    if (!tensor.defined()) return {};
    return {tensor.const_data_ptr<Element>(), static_cast<size_t>(tensor.numel())};
  }
  std::vector<std::string_view> Strings(std::string_view list) const;

  int64_t TotalTokens() const;
  // The indexes of the `score` output, with the highest score first.
  std::vector<size_t> Ranking() const;

 private:
  const std::string model_;
  const std::string id_;
  const Values& outputs_;
};

std::string ToText(const nlohmann::ordered_json& json);

// Gives the JSON of a reply. May throw.
using Replier = std::function<std::string(const TaskReply&)>;

struct TaskRoute {
  enum class Body : uint8_t { kJson, kJsonOrImage, kBytes };

  Replier (*translate)(TaskRequest& request);
  HttpResponse (*refuse)(const absl::Status& error);
  Body body = Body::kJson;
  // Looks at a body before it is parsed. May be null, and may throw.
  void (*screen)(std::string_view body) = nullptr;
};

// The routes, each in the file that is named after its API.
extern const TaskRoute kOpenAiEmbeddings;
extern const TaskRoute kCohereRerank;
extern const TaskRoute kTeiEmbed, kTeiRerank, kTeiPredict, kTeiTokenize;
extern const TaskRoute kHuggingFaceInference;
extern const TaskRoute kTorchServePredictions;

// Errors in the shapes of OpenAI and of text-embeddings-inference.
HttpResponse OpenAiError(const absl::Status& error);
HttpResponse TeiError(const absl::Status& error);

// What text-embeddings-inference's /info gives. REQUIRES: the version has a task.
std::string TeiInfo(const Version& version);

// For each input, a list of {label, score}, the best first. `reply` is classify's, with `top_k`.
nlohmann::ordered_json LabelsAndScores(const TaskReply& reply);

}  // namespace torchd::api
