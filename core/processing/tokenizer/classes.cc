#include "core/processing/tokenizer/classes.h"

#include <algorithm>
#include <string_view>

#include "absl/base/no_destructor.h"
#include "absl/strings/strip.h"

#include "core/base/text.h"

namespace torchd::tokenizer {
namespace {

using Json = nlohmann::json;

// From a form such as {"[CLS]", "A", "[SEP]"}. The second text and what follows have `second_type`.
Json TemplateOf(const std::vector<Json>& parts, int second_type) {
  Json slots = Json::array();
  for (int type = 0; const Json& part : parts) {
    if (part == "B") type = second_type;
    const char* const kind = part == "A" || part == "B" ? "Sequence" : "SpecialToken";
    slots.push_back({{kind, {{"id", part}, {"type_id", type}}}});
  }
  return slots;
}

Json Templates(const std::vector<Json>& single, const std::vector<Json>& pair, int second_type) {
  return {{"type", "TemplateProcessing"},
          {"single", TemplateOf(single, second_type)},
          {"pair", TemplateOf(pair, second_type)}};
}

Json RobertaProcessing(const Json& start, const Json& end, bool trims, bool adds_space) {
  return {{"type", "RobertaProcessing"},
          {"cls", start},
          {"sep", end},
          {"trim_offsets", trims},
          {"add_prefix_space", adds_space}};
}

// Keeps the file's vocabulary and merges, and none of its model's settings.
void SetModel(Json model, Json& file) {
  for (const char* key : {"vocab", "merges"}) {
    if (file.at("model").contains(key)) model[key] = std::move(file["model"][key]);
  }
  file["model"] = std::move(model);
}

void AsWordPiece(const Json& settings, Json& file) {
  SetModel({{"type", "WordPiece"}, {"unk_token", settings.at("unk_token")}}, file);
  file["normalizer"] = {{"type", "BertNormalizer"},
                        {"handle_chinese_chars", JsonOr(settings, "tokenize_chinese_chars", true)},
                        {"strip_accents", JsonAt(settings, "strip_accents")},
                        {"lowercase", JsonOr(settings, "do_lower_case", true)}};
  file["pre_tokenizer"] = {{"type", "BertPreTokenizer"}};
}

void AsBert(const Json& settings, Json& file) {
  AsWordPiece(settings, file);
  file["post_processor"] = {{"type", "BertProcessing"},
                            {"cls", settings.at("cls_token")},
                            {"sep", settings.at("sep_token")}};
}

void AsMpNet(const Json& settings, Json& file) {
  AsWordPiece(settings, file);
  file["post_processor"] =
      RobertaProcessing(settings.at("cls_token"), settings.at("sep_token"), true, false);
}

void AsGpt2(const Json& settings, Json& file) {
  SetModel({{"type", "BPE"}}, file);
  file["normalizer"] = nullptr;
  file["pre_tokenizer"] = {{"type", "ByteLevel"},
                           {"add_prefix_space", JsonOr(settings, "add_prefix_space", false)}};
}

void AsRoberta(const Json& settings, Json& file) {
  AsGpt2(settings, file);
  file["post_processor"] = RobertaProcessing(settings.at("cls_token"), settings.at("sep_token"),
                                             JsonOr(settings, "trim_offsets", true),
                                             JsonOr(settings, "add_prefix_space", false));
}

void SplitFirst(const char* regex, bool keeps_only_matches, Json& file) {
  const Json split = {{"type", "Split"},
                      {"pattern", {{"Regex", regex}}},
                      {"behavior", keeps_only_matches ? "Removed" : "Isolated"},
                      {"invert", keeps_only_matches}};
  file["pre_tokenizer"] = {{"type", "Sequence"},
                           {"pretokenizers", Json::array({split, file["pre_tokenizer"]})}};
}

void AsQwen2(const Json& settings, Json& file) {
  AsGpt2(settings, file);
  file["normalizer"] = {{"type", "NFC"}};
  file["pre_tokenizer"]["use_regex"] = false;
  SplitFirst(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
             R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
             false, file);
}

void AsClip(const Json& settings, Json& file) {
  SetModel(
      {{"type", "BPE"}, {"end_of_word_suffix", "</w>"}, {"unk_token", settings.at("unk_token")}},
      file);
  file["normalizer"] = Json::parse(R"({"type": "Sequence", "normalizers": [
      {"type": "NFC"},
      {"type": "Replace", "pattern": {"Regex": "\\s+"}, "content": " "},
      {"type": "Lowercase"}]})");
  file["pre_tokenizer"] = {{"type", "ByteLevel"}, {"add_prefix_space", false}};
  SplitFirst(R"(<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|)"
             R"([\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+)",
             true, file);
  file["post_processor"] =
      RobertaProcessing(settings.at("bos_token"), settings.at("eos_token"), false, false);
}

// Keeps only the Precompiled step of the file's normalizer.
void AsSentencePiece(int64_t unknown, bool adds_space, Json& file) {
  SetModel({{"type", "Unigram"}, {"unk_id", unknown}}, file);
  const Json normalizer = std::exchange(file["normalizer"], nullptr);
  for (const Json& step : JsonOr(normalizer, "normalizers", Json::array({normalizer}))) {
    if (JsonAt(step, "type") == "Precompiled" && file["normalizer"].is_null())
      file["normalizer"] = step;
  }
  const Json spaces = {{"type", "WhitespaceSplit"}};
  const Json marks = {
      {"type", "Metaspace"}, {"replacement", "▁"}, {"add_prefix_space", adds_space}};
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", Json::array({spaces, marks})}};
}

void AsXlmRoberta(const Json& settings, Json& file) {
  AsSentencePiece(3, JsonOr(settings, "add_prefix_space", true), file);
  file["post_processor"] =
      RobertaProcessing(settings.at("bos_token"), settings.at("eos_token"), false, false);
}

void AsCamembert(const Json& settings, Json& file) {
  AsXlmRoberta(settings, file);
  const Json& vocab = file["model"].at("vocab");
  const auto unknown = std::ranges::find_if(
      vocab, [&](const Json& entry) { return entry.at(0) == settings.at("unk_token"); });
  file["model"]["unk_id"] = unknown != vocab.end() ? std::distance(vocab.begin(), unknown) : 0;
}

void AsT5(const Json& settings, Json& file) {
  AsSentencePiece(2, true, file);
  const Json& end = settings.at("eos_token");
  file["post_processor"] = Templates({"A", end}, {"A", end, "B", end}, 0);
}

const std::vector<TokenizerClass>& Classes() {
  using Tokens = std::map<std::string, std::string>;
  static const absl::NoDestructor<std::vector<TokenizerClass>> classes([] {
    const Tokens bert = {{"unk_token", "[UNK]"},
                         {"sep_token", "[SEP]"},
                         {"pad_token", "[PAD]"},
                         {"cls_token", "[CLS]"},
                         {"mask_token", "[MASK]"}};
    const Tokens roberta = {{"bos_token", "<s>"},    {"eos_token", "</s>"},  {"unk_token", "<unk>"},
                            {"sep_token", "</s>"},   {"pad_token", "<pad>"}, {"cls_token", "<s>"},
                            {"mask_token", "<mask>"}};
    Tokens mpnet = roberta;
    mpnet["unk_token"] = "[UNK]";
    const Tokens t5 = {{"eos_token", "</s>"}, {"unk_token", "<unk>"}, {"pad_token", "<pad>"}};
    const Tokens gpt2 = {{"eos_token", "<|endoftext|>"}, {"unk_token", "<|endoftext|>"}};
    Tokens clip = gpt2;
    clip.insert({{"bos_token", "<|startoftext|>"}, {"pad_token", "<|endoftext|>"}});
    return std::vector<TokenizerClass>{
        {{"Bert", "Electra", "MobileBert", "SqueezeBert", "ConvBert"},
         {"bert", "distilbert", "electra", "ernie", "megatron-bert", "mobilebert", "nomic_bert",
          "squeezebert", "convbert"},
         bert,
         true,
         AsBert},
        {{"DistilBert"}, {}, bert, false, AsBert},
        {{"MPNet"}, {"mpnet"}, mpnet, false, AsMpNet},
        {{"Roberta", "Bart", "Longformer"},
         {"roberta", "bart", "longformer", "data2vec-text"},
         roberta,
         false,
         AsRoberta},
        {{"XLMRoberta"}, {"xlm-roberta", "gte", "xmod"}, roberta, false, AsXlmRoberta},
        {{"Camembert"}, {"camembert"}, roberta, false, AsCamembert},
        {{"T5"}, {"t5", "mt5"}, t5, false, AsT5},
        {{"GPT2"}, {"gpt2", "gpt_neo", "gptj", "opt", "phi"}, gpt2, false, AsGpt2},
        {{"Qwen2"}, {"qwen2", "qwen3", "qwen2_moe", "qwen3_moe"}, gpt2, false, AsQwen2},
        {{"CLIP"}, {"clip", "clip_text_model"}, clip, false, AsClip}};
  }());
  return *classes;
}

const TokenizerClass* FindClass(std::vector<std::string> TokenizerClass::* list,
                                std::string_view name) {
  const auto found = std::ranges::find_if(Classes(), [&](const TokenizerClass& each) {
    return std::ranges::count(each.*list, name) > 0;
  });
  return found != Classes().end() ? &*found : nullptr;
}

}  // namespace

const TokenizerClass& BertClass() { return Classes()[0]; }

const TokenizerClass* ChooseClass(const Json& settings, const Json& config) {
  const auto model_type = JsonOr<std::string>(config, "model_type", "");
  const std::string declared =
      JsonOr(settings, "tokenizer_class", JsonOr<std::string>(config, "tokenizer_class", ""));
  const std::string_view name = absl::StripSuffix(absl::StripSuffix(declared, "Fast"), "Tokenizer");
  // For these types, transformers disregards the class that the folder names.
  if (model_type == "qwen2") return FindClass(&TokenizerClass::model_types, model_type);
  if (MatchesAny(std::vector<std::string>{"glm*", "gpt_bigcode", "granite*", "ministral*",
                                          "mistral*", "mixtral", "modernbert*", "olmo2", "olmo3",
                                          "phi3", "stablelm", "umt5", "xlm-roberta-xl"},
                 model_type) ||
      name == "PreTrained" || name == "TokenizersBackend" || (name.empty() && model_type.empty()))
    return nullptr;
  const TokenizerClass* const known = name.empty()
                                          ? FindClass(&TokenizerClass::model_types, model_type)
                                          : FindClass(&TokenizerClass::names, name);
  // transformers 5 saves the stages that the class has built.
  if (known != nullptr || JsonAt(settings, "backend") == "tokenizers") return known;
  Reject("torchd has no ", name.empty() ? "tokenizer for the model_type " : "tokenizer_class ",
         Quote(name.empty() ? model_type : declared),
         "; load the tokenizer with transformers 5, and save it to the folder again");
}

}  // namespace torchd::tokenizer
