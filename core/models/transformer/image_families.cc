// The families that read images, and CLIP. Their defaults are those of transformers' config
// classes.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "core/models/catalog.h"
#include "core/models/transformer/families.h"

namespace torchd {
namespace {

using Pool = HeadSpec::Pool;

// One number, or a height and a width.
ImageSpec::Pair PairAt(const ModelSettings& settings, const std::string& key, int64_t fallback) {
  const Options& config = settings.config();
  const auto sides = config.IsList(key) ? config.Get<std::vector<int64_t>>(key)
                                        : std::vector(2, config.Size(key, 1, fallback));
  if (sides.size() != 2 || std::ranges::min(sides) < 1 || std::ranges::max(sides) > INT16_MAX)
    config.Refuse(key, "expected a height and a width");
  settings.Note(key, absl::StrCat(sides[0], " by ", sides[1]));
  return {sides[0], sides[1]};
}

ImageSpec ImageOf(const ModelSettings& settings, int64_t patch) {
  return {.channels = settings.config().Size("num_channels", 1, 3),
          .size = PairAt(settings, "image_size", 224),
          .patch = PairAt(settings, "patch_size", patch),
          .patches = "embeddings.patch_embeddings.projection",
          .positions = "embeddings.position_embeddings",
          .tokens = {"embeddings.cls_token"}};
}

// The names are those in saved files. transformers has had others in memory since its version 5.
TransformerSpec VitTower(const FamilyRequest& request, int64_t patch, double epsilon) {
  const ModelSettings& settings = request.settings;
  StackSpec stack = StackOf(settings);
  stack.head_width = settings.Size("head_dim", stack.head_width);
  stack.norm.epsilon = settings.Get("layer_norm_eps", epsilon);
  stack.activation = settings.ActivationAt("hidden_act", "gelu");
  stack.norms_first = true;
  stack.attention_input_has_bias = settings.config().Get("qkv_bias", true);
  stack.names = {.layers = "encoder.layer",
                 .attention_input = {"attention.attention.query", "attention.attention.key",
                                     "attention.attention.value"},
                 .attention_output = "attention.output.dense",
                 .attention_norm = "layernorm_before",
                 .mlp_input = {"intermediate.dense"},
                 .mlp_output = "output.dense",
                 .mlp_norm = "layernorm_after",
                 .output_norm = "layernorm"};
  return {.towers = {{request.prefix, ImageOf(settings, patch), std::move(stack)}},
          .unused_tensors = {"*embeddings.mask_token"}};
}

// `layers` is what the list of layers is called in memory.
void AddAliases(const std::string& layers, TransformerSpec& spec) {
  const StackSpec::Names& names = spec.towers[0].stack.names;
  const auto add = [&](const std::string& in_memory, const std::string& saved) {
    spec.aliases[absl::StrCat("*", layers, ".*.", in_memory, ".*")] =
        absl::StrCat("*", names.layers, ".*.", saved, ".*");
  };
  add("attention.q_proj", names.attention_input[0]);
  add("attention.k_proj", names.attention_input[1]);
  add("attention.v_proj", names.attention_input[2]);
  add("attention.o_proj", names.attention_output);
  if (layers == names.layers) return;
  add("mlp.fc1", names.mlp_input[0]);
  add("mlp.fc2", names.mlp_output);
  add(names.attention_norm, names.attention_norm);
  add(names.mlp_norm, names.mlp_norm);
}

TowerSpec ClipTower(const ModelSettings& settings, bool is_text) {
  StackSpec stack =
      StackOf(settings, is_text ? UsualSizes{512, 12, 8, 2048} : UsualSizes(), is_text);
  stack.norm.epsilon = settings.Get("layer_norm_eps", 1e-5);
  stack.activation = settings.ActivationAt("hidden_act", "quick_gelu");
  stack.norms_first = true;
  stack.names = {.input_norm = is_text ? "" : "pre_layrnorm",
                 .layers = "encoder.layers",
                 .attention_input = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                 .attention_output = "self_attn.out_proj",
                 .attention_norm = "layer_norm1",
                 .mlp_input = {"mlp.fc1"},
                 .mlp_output = "mlp.fc2",
                 .mlp_norm = "layer_norm2",
                 .output_norm = is_text ? "final_layer_norm" : ""};
  if (is_text) {
    const Options& config = settings.config();
    return {
        "text_model.",
        TextSpec{{"embeddings.token_embedding", config.Size("vocab_size", 1, 49408)},
                 {"embeddings.position_embedding", config.Size("max_position_embeddings", 1, 77)}},
        std::move(stack)};
  }
  ImageSpec image = ImageOf(settings, 32);
  image.is_like_clip = true;
  image.patches = "embeddings.patch_embedding";
  image.positions = "embeddings.position_embedding.weight";
  image.tokens = {"embeddings.class_embedding"};
  return {"vision_model.", std::move(image), std::move(stack)};
}

// Adds one of CLIP's towers, and returns the head that pools it. It projects if `projects`.
HeadSpec AddClipTower(const FamilyRequest& request, bool is_text, bool projects,
                      TransformerSpec& spec) {
  const Options& config = request.settings.config();
  const std::string key = is_text ? "text_config" : "vision_config";
  const bool is_nested =
      config.Has(key) || request.task == "Model" || request.task == "ForImageClassification";
  // Old configs have a second copy, which wins.
  const ModelSettings settings =
      is_nested ? request.settings.Under(config.Has(key + "_dict") ? key + "_dict" : key, key)
                : request.settings;
  HeadSpec head{.output = "pooler_output", .pool = Pool::kFirst, .tower = spec.towers.size()};
  spec.towers.push_back(ClipTower(settings, is_text));
  if (is_text) {
    // The first configs had 2 by mistake. Their end token is the largest id.
    head.token_id = settings.Size("eos_token_id", 49407, /*least=*/0);
    head.pool = head.token_id == 2 ? Pool::kLargestId : Pool::kFirstOfId;
  } else {
    head.steps = {{"vision_model.post_layernorm"}};
  }
  if (!projects) return head;
  head.output = is_text ? "text_embeds" : "image_embeds";
  const int64_t width =
      (request.task == "Model" ? config : settings.config()).Size("projection_dim", 1, 512);
  head.steps.push_back(
      {is_text ? "text_projection" : "visual_projection", width, Activation::kNone, false});
  return head;
}

}  // namespace

TransformerSpec Vit(const FamilyRequest& request) {
  TransformerSpec spec = VitTower(request, 16, 1e-12);
  AddAliases("layers", spec);
  if (request.task != "Model") {
    spec.heads = {LabelHead(request, Pool::kFirst, {})};
    return spec;
  }
  const HeadSpec::Step pooler{
      request.prefix + "pooler.dense",
      request.settings.config().Size("pooler_output_size", 1, spec.towers[0].stack.width),
      request.settings.ActivationAt("pooler_act", "tanh")};
  spec.heads = {
      {"last_hidden_state"},
      {.output = "pooler_output", .pool = Pool::kFirst, .steps = {pooler}, .is_optional = true}};
  return spec;
}

TransformerSpec Deit(const FamilyRequest& request) {
  TransformerSpec spec = Vit(request);
  std::get<ImageSpec>(spec.towers[0].input).tokens.emplace_back("embeddings.distillation_token");
  if (request.task == "ForImageClassificationWithTeacher") {
    spec.heads = {LabelHead(request, Pool::kFirst, {}, "cls_classifier"),
                  LabelHead(request, Pool::kSecond, {}, "distillation_classifier")};
    spec.heads[0].output = "cls_logits";
    spec.heads[1].output = "distillation_logits";
    spec.ending = TransformerSpec::Ending::kAverage;
  }
  return spec;
}

TransformerSpec Dinov2(const FamilyRequest& request) {
  const Options& config = request.settings.config();
  TransformerSpec spec = VitTower(request, 14, 1e-6);
  std::get<ImageSpec>(spec.towers[0].input).takes_any_size = true;
  StackSpec& stack = spec.towers[0].stack;
  const double ratio = config.Get("mlp_ratio", 4.0);
  if (ratio <= 0 || ratio > 1024) config.Refuse("mlp_ratio", "expected a number from 0 to 1024");
  stack.mlp_width = static_cast<int64_t>(static_cast<double>(stack.width) * ratio);
  StackSpec::Names& names = stack.names;
  names.attention_norm = "norm1";
  names.attention_scale = "layer_scale1.lambda1";
  names.mlp_norm = "norm2";
  names.mlp_scale = "layer_scale2.lambda1";
  names.mlp_input = {"mlp.fc1"};
  names.mlp_output = "mlp.fc2";
  if (config.Get("use_swiglu_ffn", false)) {
    stack.mlp_width = (stack.mlp_width * 2 / 3 + 7) / 8 * 8;
    stack.is_gated = true;
    stack.activation = Activation::kSilu;
    names.mlp_input = {"mlp.weights_in"};
    names.mlp_output = "mlp.weights_out";
  }
  AddAliases("encoder.layer", spec);
  spec.heads = {{"last_hidden_state"}, {"pooler_output", Pool::kFirst}};
  if (request.task != "Model") spec.heads = {LabelHead(request, Pool::kFirstAndPatchMean, {})};
  return spec;
}

TransformerSpec Clip(const FamilyRequest& request) {
  TransformerSpec spec;
  if (request.task == "Model") {
    spec.heads = {AddClipTower(request, true, true, spec),
                  AddClipTower(request, false, true, spec)};
    spec.ending = TransformerSpec::Ending::kSimilarity;
    return spec;
  }
  // One tower may be served from a checkpoint that has both.
  const bool is_text = request.task.starts_with("Text");
  spec.unused_tensors = {is_text ? "vision_model.*" : "text_model.*", "*_projection.weight",
                         "logit_scale"};
  spec.heads = {AddClipTower(request, is_text, request.task.ends_with("Projection"), spec),
                {"last_hidden_state"}};
  if (request.task == "ForImageClassification") {
    spec.heads = {LabelHead(request, Pool::kPatchMean, {})};
    spec.unused_tensors.emplace_back("vision_model.post_layernorm.*");
  }
  return spec;
}

}  // namespace torchd
