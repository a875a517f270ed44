// POST /v1/embeddings
#include "absl/strings/escaping.h"
#include "re2/re2.h"

#include "core/format/array_json.h"
#include "core/tensor/convert.h"
#include "server/api/tasks/translation.h"

namespace torchd::api {
namespace {

// Read as the model's own ids, OpenAI's would give wrong vectors.
void RefuseTokenIds(std::string_view body) {
  static constexpr LazyRE2 kIds = {R"("input"\s*:\s*\[\s*\[?\s*\d)"};
  if (!RE2::PartialMatch(body, *kIds)) return;
  Reject(
      "'input' has token ids, which may be from another tokenizer than the model's; send text. "
      "LangChain's OpenAIEmbeddings does that with check_embedding_ctx_length=False");
}

// The JSON is written by hand, as a tree of all the numbers would take longer than a small model.
std::string OpenAiReply(const TaskReply& reply, bool in_base64) {
  const at::Tensor embeddings = reply.Tensor("embedding");
  const std::span truncated = reply.Elements<bool>("truncated");
  std::string json = R"({"object":"list","data":[)";
  for (int64_t i = 0; i < embeddings.size(0); ++i) {
    const at::Tensor row = embeddings[i];
    absl::StrAppend(&json, i > 0 ? "," : "", R"({"object":"embedding","index":)", i,
                    !truncated.empty() && truncated[i] ? R"(,"truncated":true)" : "",
                    R"(,"embedding":)");
    if (in_base64) {
      absl::StrAppend(&json, "\"", absl::Base64Escape(BytesOf(row)), "\"");
    } else {
      AppendAsJson(DType::kF32, BytesOf(row), json);
    }
    json += '}';
  }
  const int64_t tokens = reply.TotalTokens();
  absl::StrAppend(&json, R"(],"model":)", JsonString(reply.model()),
                  R"(,"usage":{"prompt_tokens":)", tokens, R"(,"total_tokens":)", tokens, "}}");
  return json;
}

Replier TranslateOpenAi(TaskRequest& request) {
  const nlohmann::json& json = request.json;
  AllowOnly(json, {"model", "input", "encoding_format", "dimensions", "user", "normalize",
                   "prompt_name", "truncate", "truncation_direction"});
  request.Use("embed");
  request.AddItems("input", JsonAt(json, "input"));
  request.AddOptions(
      json, {"dimensions", "normalize", "prompt_name", "truncate", "truncation_direction"});
  const auto format = JsonOr<std::string>(json, "encoding_format", "float");
  if (format != "float" && format != "base64") Reject("'encoding_format' must be float or base64");
  return [in_base64 = format == "base64"](const TaskReply& reply) {
    return OpenAiReply(reply, in_base64);
  };
}

}  // namespace

HttpResponse OpenAiError(const absl::Status& error) {
  HttpResponse response = ErrorResponse(error);
  const char* const type = response.status == 429   ? "rate_limit_error"
                           : response.status >= 500 ? "server_error"
                                                    : "invalid_request_error";
  response.body =
      ToText({{"error",
               {{"message", error.message()},
                {"type", type},
                {"param", nullptr},
                {"code", absl::IsNotFound(error) ? nlohmann::ordered_json("model_not_found")
                                                 : nlohmann::ordered_json()}}}});
  return response;
}

const TaskRoute kOpenAiEmbeddings{TranslateOpenAi, OpenAiError, TaskRoute::Body::kJson,
                                  RefuseTokenIds};

}  // namespace torchd::api
