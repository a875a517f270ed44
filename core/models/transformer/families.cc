#include "core/models/transformer/families.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_split.h"

#include "core/models/catalog.h"

namespace torchd {
namespace {

constexpr int64_t kMaxLayers = 1024;

struct Family {
  std::string_view name;        // how its classes' names start
  std::string_view model_type;  // in config.json
  std::string_view prefix;
  std::string_view tasks;     // how the names of its classes end, with spaces between them
  std::string_view headless;  // likewise, for classes that are served without their head
  TransformerSpec (*describe)(const FamilyRequest&);
};

constexpr std::string_view kTextTasks =
    "Model ForSequenceClassification ForTokenClassification ForQuestionAnswering";
constexpr std::string_view kImageTasks = "Model ForImageClassification";

// clang-format off
constexpr auto kFamilies = std::to_array<Family>({
    {"Bert", "bert", "bert.", kTextTasks, "ForMaskedLM ForPreTraining", Bert},
    {"Roberta", "roberta", "roberta.", kTextTasks, "ForMaskedLM", Roberta},
    {"XLMRoberta", "xlm-roberta", "roberta.", kTextTasks, "ForMaskedLM", Roberta},
    {"Camembert", "camembert", "roberta.", kTextTasks, "ForMaskedLM", Roberta},
    {"DistilBert", "distilbert", "distilbert.", kTextTasks, "ForMaskedLM", DistilBert},
    {"MPNet", "mpnet", "mpnet.", kTextTasks, "ForMaskedLM", MpNet},
    {"ModernBert", "modernbert", "model.", kTextTasks, "ForMaskedLM", ModernBert},
    {"Qwen3", "qwen3", "model.", kTextTasks, "ForCausalLM", Qwen3},
    {"ViT", "vit", "vit.", kImageTasks, "ForMaskedImageModeling", Vit},
    {"DeiT", "deit", "deit.", "Model ForImageClassification ForImageClassificationWithTeacher",
     "ForMaskedImageModeling", Deit},
    {"Dinov2", "dinov2", "dinov2.", kImageTasks, "", Dinov2},
    {"CLIP", "clip", "", "Model ForImageClassification TextModel TextModelWithProjection "
     "VisionModel VisionModelWithProjection", "", Clip},
});
// clang-format on

bool IsAmong(std::string_view words, std::string_view word) {
  const auto each = absl::StrSplit(words, ' ', absl::SkipEmpty());
  return std::count(each.begin(), each.end(), word) > 0;
}

}  // namespace

std::optional<TransformerClass> FindTransformerClass(const Options& config) {
  const std::string name = ArchitectureName(config);
  const auto* const typed =
      std::ranges::find(kFamilies, config.Get<std::string>("model_type", ""), &Family::model_type);
  if (typed != kFamilies.end() && name == typed->model_type)
    return TransformerClass{std::string(typed->name), "Model"};
  for (const Family& named : kFamilies) {
    // transformers' Auto classes go by model_type.
    const Family& family = typed != kFamilies.end() ? *typed : named;
    const std::string task = name.starts_with(named.name) ? name.substr(named.name.size()) : "";
    if (IsAmong(family.tasks, task) || IsAmong(family.headless, task))
      return TransformerClass{std::string(family.name), task};
  }
  return std::nullopt;
}

bool IsBuiltInModelType(std::string_view type) {
  return std::ranges::count(kFamilies, type.starts_with("clip_") ? "clip" : type,
                            &Family::model_type) > 0;
}

TransformerSpec SpecOf(const TransformerClass& which, const ModelSettings& settings,
                       EncoderUse use) {
  const Family& family = *std::ranges::find(kFamilies, which.family, &Family::name);
  const bool drops_head = use != EncoderUse::kWhole || IsAmong(family.headless, which.task);
  const bool has_prefix = which.task != "Model" && use != EncoderUse::kWithoutHeadOrPrefix;
  const FamilyRequest request{settings, drops_head ? "Model" : std::string_view(which.task),
                              std::string(has_prefix ? family.prefix : "")};
  settings.Note(kFamilyKey, family.model_type);
  if (request.task != "Model") settings.Note("architectures", which.family + which.task);
  TransformerSpec spec = family.describe(request);
  if (request.task == "Model") {
    // AutoModel drops any task's head too.
    spec.unused_tensors.insert(spec.unused_tensors.end(),
                               {"cls.*", "lm_head.*", "vocab_*", "head.*", "decoder.*",
                                "*classifier.*", "qa_outputs.*", "score.*"});
  } else {
    spec.unused_tensors.emplace_back("*pooler.dense.*");
  }
  if (drops_head && use == EncoderUse::kWhole)
    spec.warning = absl::StrCat("only the encoder of ", which.family, which.task,
                                " is served, without its pre-training head");
  return spec;
}

StackSpec StackOf(const ModelSettings& settings, const UsualSizes& sizes, bool is_causal) {
  const Options& config = settings.config();
  for (const char* key : {"is_decoder", "add_cross_attention"}) {
    if (!is_causal && config.Get(key, false)) RefuseOption(config, key);
  }
  if (config.Get("is_causal", is_causal) != is_causal) RefuseOption(config, "is_causal");
  StackSpec stack{.width = settings.Size(sizes.width_key, sizes.width),
                  .heads = settings.Size(sizes.heads_key, sizes.heads),
                  .mlp_width = config.Size(sizes.mlp_key, 1, sizes.mlp_width),
                  .is_causal = is_causal};
  stack.key_heads = stack.heads;
  stack.head_width = stack.width / stack.heads;
  if (stack.width % stack.heads != 0 && !config.Has("head_dim"))
    config.Refuse(sizes.heads_key, absl::StrCat("it must divide ", sizes.width_key));
  const int64_t depth = settings.Size(sizes.layers_key, sizes.layers, /*least=*/0);
  if (depth > kMaxLayers)
    config.Refuse(sizes.layers_key, absl::StrCat("the limit is ", kMaxLayers));
  stack.layers.resize(depth);
  return stack;
}

HeadSpec LabelHead(const FamilyRequest& request, HeadSpec::Pool pool,
                   std::vector<HeadSpec::Step> steps, const std::string& name, bool has_bias) {
  if (const int64_t labels = request.settings.LabelCount(); labels > 0)
    steps.push_back({name, labels, Activation::kNone, has_bias});
  return {"logits", pool, std::move(steps)};
}

}  // namespace torchd
