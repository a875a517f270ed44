#include "core/processing/tokenizer/post_processor.h"

#include <algorithm>

#include "core/base/text.h"

namespace torchd::tokenizer {
namespace {

using Slot = PostProcessor::Slot;
using IdOf = std::function<int32_t(const std::string&)>;

std::vector<Slot> ReadTemplate(const nlohmann::json& json, const char* key, const IdOf& id_of) {
  std::vector<Slot> slots;
  for (const nlohmann::json& entry : json.at(key)) {
    const bool is_text = entry.contains("Sequence");
    const nlohmann::json& part = entry.at(is_text ? "Sequence" : "SpecialToken");
    const auto name = part.at("id").get<std::string>();
    const int32_t type = JsonOr(part, "type_id", 0);
    const nlohmann::json& ids = JsonAt(JsonAt(JsonAt(json, "special_tokens"), name), "ids");
    if (is_text) {
      slots.push_back({name == "A" ? 0 : 1, 0, type});
    } else if (ids.is_null()) {
      slots.push_back({-1, id_of(name), type});
    } else {
      for (const int32_t id : ids) slots.push_back({-1, id, type});
    }
  }
  return slots;
}

}  // namespace

void PostProcessor::Read(const nlohmann::json& json, const IdOf& id_of) {
  if (json.is_null()) return;
  const auto type = json.at("type").get<std::string>();
  if (type == "Sequence") {
    for (const nlohmann::json& step : json.at("processors")) Read(step, id_of);
    return;
  }
  if (type == "ByteLevel" || type == "RobertaProcessing") {
    trims_offsets = JsonOr(json, "trim_offsets", true);
    keeps_first_space = JsonOr(json, "add_prefix_space", true);
    if (type == "ByteLevel") return;
  }
  if (single.size() > 1) Reject("torchd has no Sequence of two post_processors that add tokens");
  if (type == "TemplateProcessing") {
    single = ReadTemplate(json, "single", id_of);
    pair = ReadTemplate(json, "pair", id_of);
    if (std::ranges::count(single, 1, &Slot::text) > 0) Reject("its template for one text has two");
    return;
  }
  if (type != "BertProcessing" && type != "RobertaProcessing")
    Reject("torchd has no post_processor ", Quote(type));
  const auto slot_of = [&](const char* key) {
    const nlohmann::json& token = json.at(key);
    return Slot{.id = token.is_array() ? token.at(1).get<int32_t>() : id_of(token)};
  };
  const Slot start = slot_of("cls");
  const Slot end = slot_of("sep");
  single = {start, {.text = 0}, end};
  if (type == "BertProcessing") {
    pair = {start, {.text = 0}, end, {.text = 1, .type = 1}, {.id = end.id, .type = 1}};
  } else {
    pair = {start, {.text = 0}, end, end, {.text = 1}, end};
  }
}

}  // namespace torchd::tokenizer
