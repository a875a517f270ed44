#include "core/processing/tokenizer/folder_tokenizer.h"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/format/sha256.h"
#include "core/processing/tokenizer/classes.h"

namespace torchd {
namespace {

using Json = nlohmann::json;

// transformers writes a huge model_max_length to mean that there is no limit.
constexpr double kNoLength = 1e9;

// What is taken from tokenizer.json, which is too large to parse for each version.
struct ParsedTokenizer {
  Tokenizer tokenizer;
  bool cuts_start;
  bool marks_subwords;
};

// The settings of tokenizer_config.json and the files beside it.
struct TokenizerSettings {
  const tokenizer::TokenizerClass* type = nullptr;
  Json values;                // with each special token as plain text
  std::vector<Json> special;  // as in tokenizer.json's added_tokens
};

void AddSpecialToken(Json& token, std::vector<Json>& special) {
  if (!token.is_string() && !token.contains("content")) return;
  Json added = token.is_string() ? Json{{"content", token}} : token;
  added["special"] = true;
  token = added["content"];
  special.push_back(std::move(added));
}

TokenizerSettings ReadTokenizerSettings(const Assets& assets) {
  TokenizerSettings settings{.values = assets.Json("tokenizer_config.json")};
  Json& values = settings.values;
  if (!values.contains("added_tokens_decoder")) {
    Json older = assets.Json("special_tokens_map.json");
    if (values.contains("additional_special_tokens") || values.contains("extra_special_tokens"))
      older.erase("additional_special_tokens");
    values.update(older);
  }
  const Json encoder = assets.EncoderSettings();
  for (const char* key : {"tokenizer_args", "processor_kwargs"})
    values.update(JsonOr(encoder, key, Json::object()));
  if (!JsonAt(values, "auto_map").is_null())
    Reject("its tokenizer is Python code (auto_map), which torchd cannot run");
  settings.type = tokenizer::ChooseClass(values, assets.Json("config.json"));
  if (assets.Find("tokenizer.json") == nullptr && settings.type == nullptr &&
      !values.contains("tokenizer_class"))
    settings.type = &tokenizer::BertClass();
  if (settings.type != nullptr) {
    for (const auto& [key, token] : settings.type->special_tokens) values.emplace(key, token);
  }
  for (const auto& [key, value] : values.items()) {
    if (key.ends_with("_token")) AddSpecialToken(value, settings.special);
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
    if (!values.contains(key)) continue;
    for (Json& token : values[key]) AddSpecialToken(token, settings.special);
  }
  return settings;
}

// The contents of tokenizer.json, or as much of them as a vocab.txt gives.
Json ReadTokenizerFile(const Assets& assets, const TokenizerSettings& settings) {
  if (assets.Find("tokenizer.json") != nullptr) return assets.Json("tokenizer.json");
  const std::string* const lines = assets.Find("vocab.txt");
  if (lines == nullptr || settings.type == nullptr ||
      settings.type->rebuild != tokenizer::BertClass().rebuild)
    Reject("there is no tokenizer.json; load the tokenizer with transformers, and save it again");
  if (!IsUtf8(*lines)) Reject("vocab.txt must be encoded as UTF-8");
  Json vocab = Json::object();
  const std::string_view text = absl::StripSuffix(absl::StripPrefix(*lines, "\uFEFF"), "\n");
  for (int id = 0; const std::string_view line : absl::StrSplit(text, '\n'))
    vocab[absl::StripTrailingAsciiWhitespace(line)] = id++;
  return {{"model", {{"vocab", std::move(vocab)}}}};
}

// Gathers the added tokens from all the files that may list them, in transformers' order.
Json AllAddedTokens(const Assets& assets, const TokenizerSettings& settings, const Json& in_file) {
  const auto contents_of = [](const auto& tokens) {
    std::set<Json> contents;
    for (const Json& token : tokens) contents.insert(JsonAt(token, "content"));
    return contents;
  };
  std::map<int64_t, Json> by_id;
  if (const Json& decoder = JsonAt(settings.values, "added_tokens_decoder"); !decoder.is_null()) {
    for (const auto& [text, token] : decoder.items()) {
      if (int64_t id = 0; absl::SimpleAtoi(text, &id)) by_id[id] = token;
    }
  } else {
    const std::set<Json> special = contents_of(settings.special);
    for (const Json older = assets.Json("added_tokens.json");
         const auto& [content, id] : older.items())
      by_id[id] = {{"content", content}, {"special", special.contains(content)}};
    for (const Json& token : in_file) by_id[token.at("id")] = token;
  }
  Json all = settings.type == nullptr && in_file.is_array() ? in_file : Json::array();
  for (const auto& [id, token] : by_id) all.push_back(token);
  for (std::set<Json> listed = contents_of(all); const Json& token : settings.special) {
    if (listed.insert(token["content"]).second) all.push_back(token);
  }
  return all;
}

std::shared_ptr<const ParsedTokenizer> ParseTokenizer(const Assets& assets,
                                                      const TokenizerSettings& settings,
                                                      bool lowers) {
  Json file = ReadTokenizerFile(assets, settings);
  return Within(assets.Find("tokenizer.json") != nullptr ? "tokenizer.json" : "vocab.txt", [&] {
    if (settings.type != nullptr) settings.type->rebuild(settings.values, file);
    file["added_tokens"] = AllAddedTokens(assets, settings, file["added_tokens"]);
    if (Json& normalizer = file["normalizer"]; lowers) {
      const Json lowercase = {{"type", "Lowercase"}};
      if (std::ranges::count(JsonAt(normalizer, "normalizers"), lowercase) == 0)
        normalizer = {{"type", "Sequence"}, {"normalizers", Json::array({lowercase, normalizer})}};
    }
    const Json& model = file.at("model");
    const char* const usual_prefix = JsonAt(model, "type") == "WordPiece" ? "##" : "";
    return std::shared_ptr<const ParsedTokenizer>(new ParsedTokenizer{
        Tokenizer(file, JsonOr(settings.values, "split_special_tokens", false)),
        JsonAt(JsonAt(file, "truncation"), "direction") == "Left",
        !JsonOr<std::string>(model, "continuing_subword_prefix", usual_prefix).empty()});
  });
}

size_t MaxTokens(const Assets& assets, const Json& settings) {
  const Json encoder = assets.EncoderSettings();
  double length = JsonOr(settings, "model_max_length", JsonOr(settings, "max_len", kNoLength));
  const Json whole = assets.Json("config.json");
  const Json config = JsonOr(whole, "text_config", whole);
  double positions =
      JsonOr(config, "max_position_embeddings", JsonOr(config, "n_positions", kNoLength));
  // These families count positions from 2.
  if (MatchesAny(std::vector<std::string>{"*roberta", "camembert", "mpnet"},
                 JsonOr<std::string>(config, "model_type", "")))
    positions -= 2;
  const auto sets_length = [&](const char* key) {
    return JsonAt(encoder, key).contains("model_max_length");
  };
  if (!sets_length("tokenizer_args") && !sets_length("processor_kwargs"))
    length = JsonOr(encoder, "max_seq_length", length);
  if (positions > 0) length = std::min(length, positions);
  if (!(length >= 1)) Reject("the tokenizer's limit on length must be at least 1");
  return length < kNoLength - 2 ? static_cast<size_t>(length) : SIZE_MAX;
}

}  // namespace

bool FolderTokenizer::IsIn(const Assets& assets) {
  return std::ranges::any_of(kTokenizerFiles,
                             [&](const char* name) { return assets.Find(name) != nullptr; });
}

FolderTokenizer::FolderTokenizer(const Assets& assets, Memo& memo) {
  const TokenizerSettings settings = ReadTokenizerSettings(assets);
  const Json& values = settings.values;
  const bool lowers = JsonOr(assets.EncoderSettings(), "do_lower_case", false);
  std::string key =
      absl::StrCat("tokenizer ", settings.type != nullptr ? settings.type->names[0] : "", lowers,
                   Json(settings.special).dump(), values.dump());
  for (const char* name : kTokenizerFiles) {
    if (const std::string* text = assets.Find(name)) absl::StrAppend(&key, name, Sha256Of(*text));
  }
  key = Sha256Of(key);
  std::shared_ptr<const ParsedTokenizer> parsed = memo.Find<ParsedTokenizer>(key);
  if (parsed == nullptr) memo.Note(key, parsed = ParseTokenizer(assets, settings, lowers));
  tokenizer = {parsed, &parsed->tokenizer};

  marks_subwords = parsed->marks_subwords;
  framing.max_tokens = MaxTokens(assets, values);
  framing.cuts_start =
      JsonOr<std::string>(values, "truncation_side", parsed->cuts_start ? "left" : "") == "left";
  const Json& inputs = JsonAt(values, "model_input_names");
  // Of the classes that torchd does not know, DeBERTa's are those that give token types.
  gives_token_types =
      !inputs.is_null() ? std::ranges::count(inputs, Json("token_type_ids")) > 0
      : settings.type != nullptr
          ? settings.type->gives_token_types
          : JsonOr<std::string>(values, "tokenizer_class", "").starts_with("Deberta");
  padding = tokenizer->IdOf(JsonOr<std::string>(values, "pad_token", ""));
  unknown = tokenizer->IdOf(JsonOr<std::string>(values, "unk_token", ""));
  for (const Json& token : settings.special) special.insert(tokenizer->IdOf(token["content"]));
}

}  // namespace torchd
