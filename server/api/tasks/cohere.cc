// POST /v1/rerank and /v2/rerank, in one shape that suits the clients of Cohere and of Jina.
#include <ranges>

#include "core/base/random_token.h"
#include "server/api/tasks/translation.h"

namespace torchd::api {
namespace {

Replier TranslateCohere(TaskRequest& request) {
  const nlohmann::json& json = request.json;
  AllowOnly(json, {"model", "query", "documents", "top_n", "return_documents", "max_tokens_per_doc",
                   "rank_fields", "prompt_name", "truncate"});
  if (JsonOr(json, "rank_fields", nlohmann::json{"text"}) != nlohmann::json{"text"})
    Reject(R"('rank_fields' can only be ["text"])");
  request.Use("rerank");
  request.AddItems("documents", JsonAt(json, "documents"));
  request.AddOptions(json, {"query", "prompt_name", "truncate"});
  request.AddOption(json, "max_tokens_per_doc", "max_tokens_per_text");
  request.Add("activation", std::string("sigmoid"));
  const auto top = JsonOr<int64_t>(json, "top_n", INT64_MAX);
  if (top < 1) Reject("'top_n' must be at least 1");
  nlohmann::json documents;
  if (JsonOr(json, "return_documents", false)) {
    const nlohmann::json& given = json["documents"];
    for (const nlohmann::json& each : given.is_array() ? given : nlohmann::json::array({given}))
      documents.push_back(each.is_object() ? each : nlohmann::json{{"text", each}});
  }
  return [top, documents = std::move(documents)](const TaskReply& reply) {
    const std::span scores = reply.Elements<float>("score");
    const std::span truncated = reply.Elements<bool>("truncated");
    nlohmann::ordered_json results;
    for (const std::vector<size_t> order = reply.Ranking();
         const size_t i : order | std::views::take(top)) {
      results.push_back({{"index", i}, {"relevance_score", scores[i]}});
      if (!documents.is_null()) results.back()["document"] = documents[i];
      if (truncated[i]) results.back()["truncated"] = true;
    }
    return ToText({{"id", reply.id().empty() ? RandomToken() : reply.id()},
                   {"model", reply.model()},
                   {"usage", {{"total_tokens", reply.TotalTokens()}}},
                   {"results", std::move(results)}});
  };
}

HttpResponse CohereError(const absl::Status& error) {
  HttpResponse response = ErrorResponse(error);
  response.body = ToText({{"message", error.message()}});
  return response;
}

}  // namespace

const TaskRoute kCohereRerank{TranslateCohere, CohereError};

}  // namespace torchd::api
