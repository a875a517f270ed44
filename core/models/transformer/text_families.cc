// The families that read token ids. Their defaults are those of transformers' config classes.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"

#include "core/models/catalog.h"
#include "core/models/transformer/families.h"

namespace torchd {
namespace {

using Pool = HeadSpec::Pool;
using Steps = std::vector<HeadSpec::Step>;

constexpr std::string_view kForSequence = "ForSequenceClassification";

// Gives the tower the head of the request's task. `sequence` is the head that classifies a whole
// text, and `per_token` are the steps before the other tasks' last layer.
TransformerSpec WithTextHead(const FamilyRequest& request, TowerSpec tower, HeadSpec sequence,
                             Steps per_token = {}, const std::string& span_layer = "qa_outputs") {
  tower.prefix = request.prefix;
  TransformerSpec spec{.towers = {std::move(tower)}};
  if (request.task == "Model") {
    spec.heads = {{"last_hidden_state"}};
  } else if (request.task == kForSequence) {
    spec.heads = {std::move(sequence)};
  } else if (request.task == "ForTokenClassification") {
    spec.heads = {LabelHead(request, Pool::kNone, std::move(per_token))};
  } else {
    per_token.push_back({span_layer, 2});
    spec.heads = {{"logits", Pool::kNone, std::move(per_token)}};
    spec.ending = TransformerSpec::Ending::kSpan;
  }
  return spec;
}

HeadSpec::Step PoolerOf(const FamilyRequest& request, const TowerSpec& tower) {
  return {request.prefix + "pooler.dense", tower.stack.width, Activation::kTanh};
}

TransformerSpec WithPoolerAndTextHead(const FamilyRequest& request, const TowerSpec& tower,
                                      HeadSpec sequence) {
  TransformerSpec spec = WithTextHead(request, tower, std::move(sequence));
  if (request.task == "Model")
    spec.heads.push_back({.output = "pooler_output",
                          .pool = Pool::kFirst,
                          .steps = {PoolerOf(request, tower)},
                          .is_optional = true});
  return spec;
}

TowerSpec BertTower(const ModelSettings& settings, int64_t words) {
  const Options& config = settings.config();
  if (config.Get<std::string>("position_embedding_type", "absolute") != "absolute")
    RefuseOption(config, "position_embedding_type");
  StackSpec stack = StackOf(settings);
  stack.norm.epsilon = settings.Get("layer_norm_eps", 1e-12);
  stack.activation = settings.ActivationAt("hidden_act", "gelu");
  stack.names = {
      .input_norm = "embeddings.LayerNorm",
      .layers = "encoder.layer",
      .attention_input = {"attention.self.query", "attention.self.key", "attention.self.value"},
      .attention_output = "attention.output.dense",
      .attention_norm = "attention.output.LayerNorm",
      .mlp_input = {"intermediate.dense"},
      .mlp_output = "output.dense",
      .mlp_norm = "output.LayerNorm"};
  const TextSpec text{
      {"embeddings.word_embeddings", config.Size("vocab_size", 1, words)},
      {"embeddings.position_embeddings", config.Size("max_position_embeddings", 1, 512)},
      {"embeddings.token_type_embeddings", config.Size("type_vocab_size", 1, 2)}};
  return {.input = text, .stack = std::move(stack)};
}

HeadSpec RobertaClassifier(const FamilyRequest& request, const TowerSpec& tower) {
  return LabelHead(request, Pool::kFirst,
                   {{"classifier.dense", tower.stack.width, Activation::kTanh}},
                   "classifier.out_proj");
}

// The base of plain rotary positions, from `rope_parameters` or a part of it, or else from the key
// that older configs have.
double RopeBase(const Options& config, const std::optional<Options>& parameters,
                const std::string& old_key, double fallback) {
  if (config.Has("rope_scaling")) {
    const auto scaling = config.Get<Options>("rope_scaling");
    if (scaling.Get<std::string>("rope_type", "") != "default" || scaling.Keys().size() > 1)
      RefuseOption(config, "rope_scaling");
  }
  if (std::ranges::count(config.Keys(), old_key) > 0 && !config.Has(old_key))
    RefuseOption(config, old_key);
  double base = config.Get(old_key, fallback);
  if (parameters) {
    if (parameters->Get<std::string>("rope_type", "default") != "default")
      RefuseOption(*parameters, "rope_type");
    base = parameters->Get("rope_theta", base);
    for (const std::string& key : parameters->UnknownKeys()) RefuseOption(*parameters, key);
  }
  if (base <= 0) config.Refuse(old_key, "expected a positive base for the rotary positions");
  return base;
}

std::optional<Options> OptionsAt(const std::optional<Options>& config, const std::string& key) {
  return config && config->Has(key) ? std::optional(config->Get<Options>(key)) : std::nullopt;
}

// Whether each layer's attention has a limited reach. `by_default` takes a layer's index.
std::vector<bool> SlidingLayers(const ModelSettings& settings, const StackSpec& stack,
                                absl::FunctionRef<bool(int64_t)> by_default) {
  const Options& config = settings.config();
  if (stack.head_width % 2 != 0)
    config.Refuse("hidden_size", "rotary positions need heads of an even width");
  const auto types = config.Get<std::vector<std::string>>("layer_types", {});
  std::vector<bool> slides;
  for (int64_t i = 0; i < std::ssize(stack.layers); ++i) {
    if (config.Has("layer_types") && (i >= std::ssize(types) || (types[i] != "sliding_attention" &&
                                                                 types[i] != "full_attention")))
      RefuseOption(config, "layer_types");
    slides.push_back(types.empty() ? by_default(i) : types[i] == "sliding_attention");
  }
  settings.Note("which layers slide",
                absl::StrJoin(std::vector<int>(slides.begin(), slides.end()), ""));
  return slides;
}

}  // namespace

TransformerSpec Bert(const FamilyRequest& request) {
  const TowerSpec tower = BertTower(request.settings, 30522);
  return WithPoolerAndTextHead(request, tower,
                               LabelHead(request, Pool::kFirst, {PoolerOf(request, tower)}));
}

TransformerSpec Roberta(const FamilyRequest& request) {
  TowerSpec tower = BertTower(request.settings, 50265);
  std::get<TextSpec>(tower.input).positions_follow =
      request.settings.Size("pad_token_id", 1, /*least=*/0);
  return WithPoolerAndTextHead(request, tower, RobertaClassifier(request, tower));
}

TransformerSpec MpNet(const FamilyRequest& request) {
  TowerSpec tower = BertTower(request.settings, 30527);
  auto& text = std::get<TextSpec>(tower.input);
  text.positions_follow = 1;  // whatever pad_token_id says
  text.token_types = {};
  tower.stack.relative_buckets =
      request.settings.config().Size("relative_attention_num_buckets", 32, 32);
  StackSpec::Names& names = tower.stack.names;
  names.attention_input = {"attention.attn.q", "attention.attn.k", "attention.attn.v"};
  names.attention_output = "attention.attn.o";
  names.attention_norm = "attention.LayerNorm";
  names.relative_bias = "encoder.relative_attention_bias";
  return WithPoolerAndTextHead(request, tower, RobertaClassifier(request, tower));
}

TransformerSpec DistilBert(const FamilyRequest& request) {
  const Options& config = request.settings.config();
  // transformers takes BERT's keys for these three too, and prefers them.
  const auto key = [&](const char* usual, const char* own) {
    return config.Has(usual) ? usual : own;
  };
  StackSpec stack = StackOf(request.settings, {.layers = 6,
                                               .width_key = key("hidden_size", "dim"),
                                               .layers_key = key("num_hidden_layers", "n_layers"),
                                               .heads_key = key("num_attention_heads", "n_heads"),
                                               .mlp_key = "hidden_dim"});
  stack.activation = request.settings.ActivationAt("activation", "gelu");
  stack.names = {.input_norm = "embeddings.LayerNorm",
                 .layers = "transformer.layer",
                 .attention_input = {"attention.q_lin", "attention.k_lin", "attention.v_lin"},
                 .attention_output = "attention.out_lin",
                 .attention_norm = "sa_layer_norm",
                 .mlp_input = {"ffn.lin1"},
                 .mlp_output = "ffn.lin2",
                 .mlp_norm = "output_layer_norm"};
  const TextSpec text{
      {"embeddings.word_embeddings", config.Size("vocab_size", 1, 30522)},
      {"embeddings.position_embeddings", config.Size("max_position_embeddings", 1, 512)}};
  return WithTextHead(
      request, {.input = text, .stack = stack},
      LabelHead(request, Pool::kFirst, {{"pre_classifier", stack.width, Activation::kRelu}}));
}

TransformerSpec ModernBert(const FamilyRequest& request) {
  const ModelSettings& settings = request.settings;
  const Options& config = settings.config();
  StackSpec stack = StackOf(settings, {.layers = 22, .mlp_width = 1152});
  if (config.Has("head_dim")) RefuseOption(config, "head_dim");
  stack.norm = {settings.Get("norm_eps", 1e-5), config.Get("norm_bias", false)};
  stack.activation = settings.ActivationAt("hidden_activation", "gelu");
  stack.norms_first = stack.is_gated = true;
  stack.attention_input_has_bias = stack.attention_output_has_bias =
      config.Get("attention_bias", false);
  stack.mlp_has_bias = config.Get("mlp_bias", false);
  const std::optional<Options> rope = OptionsAt(config, "rope_parameters");
  const StackSpec::Layer global{
      -1, settings.Note("global_rope_theta", RopeBase(config, OptionsAt(rope, "full_attention"),
                                                      "global_rope_theta", 160'000))};
  const StackSpec::Layer local{
      settings.Size("local_attention", 128) / 2,
      settings.Note("local_rope_theta", RopeBase(config, OptionsAt(rope, "sliding_attention"),
                                                 "local_rope_theta", 10'000))};
  if (config.Get("sliding_window", local.reach) != local.reach)
    RefuseOption(config, "sliding_window");
  const int64_t period = config.Size("global_attn_every_n_layers", 1, 3);
  for (size_t i = 0; const bool slides : SlidingLayers(
                         settings, stack, [&](int64_t layer) { return layer % period != 0; })) {
    stack.layers[i] = slides ? local : global;
    stack.layers[i].has_attention_norm = i > 0;
    ++i;
  }
  stack.names = {.input_norm = "embeddings.norm",
                 .layers = "layers",
                 .attention_input = {"attn.Wqkv"},
                 .attention_output = "attn.Wo",
                 .attention_norm = "attn_norm",
                 .mlp_input = {"mlp.Wi"},
                 .mlp_output = "mlp.Wo",
                 .mlp_norm = "mlp_norm",
                 .output_norm = "final_norm"};
  const TowerSpec tower{
      .input = TextSpec{{"embeddings.tok_embeddings", config.Size("vocab_size", 1, 50368)}},
      .stack = stack};
  if (request.task == "Model") return WithTextHead(request, tower, {});
  const Steps head = {
      {"head.dense", stack.width, settings.ActivationAt("classifier_activation", "gelu"),
       config.Get("classifier_bias", false)},
      {"head.norm"}};
  const auto pooling = settings.Get<std::string>("classifier_pooling", "cls");
  if (pooling != "cls" && pooling != "mean") RefuseOption(config, "classifier_pooling");
  return WithTextHead(request, tower,
                      LabelHead(request, pooling == "cls" ? Pool::kFirst : Pool::kMean, head), head,
                      "classifier");
}

TransformerSpec Qwen3(const FamilyRequest& request) {
  const ModelSettings& settings = request.settings;
  const Options& config = settings.config();
  StackSpec stack = StackOf(settings, {4096, 32, 32, 22016}, /*is_causal=*/true);
  stack.head_width = settings.Size("head_dim", 128);
  stack.key_heads = settings.Size("num_key_value_heads", stack.heads);
  if (stack.heads % stack.key_heads != 0)
    config.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  stack.norm = {.epsilon = settings.Get("rms_norm_eps", 1e-6), .has_bias = false, .is_rms = true};
  stack.activation = settings.ActivationAt("hidden_act", "silu");
  stack.norms_first = stack.is_gated = true;
  stack.attention_input_has_bias = stack.attention_output_has_bias =
      config.Get("attention_bias", false);
  stack.mlp_has_bias = false;
  const double base = settings.Note(
      "rope_theta", RopeBase(config, OptionsAt(config, "rope_parameters"), "rope_theta", 10'000));
  const bool is_null =
      std::ranges::count(config.Keys(), "sliding_window") > 0 && !config.Has("sliding_window");
  const int64_t window =
      settings.Note("sliding_window", config.Get("use_sliding_window", false) && !is_null
                                          ? config.Size("sliding_window", 1, 4096)
                                          : 0);
  const int64_t first_sliding = config.Size("max_window_layers", 0, 28);
  for (size_t i = 0; const bool slides : SlidingLayers(settings, stack, [&](int64_t layer) {
                       return window > 0 && layer >= first_sliding;
                     })) {
    if (slides && window == 0) RefuseOption(config, "layer_types");
    stack.layers[i++] = {slides ? window - 1 : -1, base};
  }
  stack.names = {.layers = "layers",
                 .attention_input = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                 .query_norm = "self_attn.q_norm",
                 .key_norm = "self_attn.k_norm",
                 .attention_output = "self_attn.o_proj",
                 .attention_norm = "input_layernorm",
                 .mlp_input = {"mlp.gate_proj", "mlp.up_proj"},
                 .mlp_output = "mlp.down_proj",
                 .mlp_norm = "post_attention_layernorm",
                 .output_norm = "norm"};
  // transformers reads position ids that start again as several texts in one row.
  const TextSpec text{.words = {"embed_tokens", config.Size("vocab_size", 1, 151936)},
                      .takes_position_ids = false};
  HeadSpec sequence = LabelHead(request, Pool::kLastNotOfId, {}, "score", /*has_bias=*/false);
  if (request.task == kForSequence) sequence.token_id = settings.Get<int64_t>("pad_token_id", -1);
  TransformerSpec spec = WithTextHead(request, {.input = text, .stack = stack}, sequence);
  if (request.task == "ForTokenClassification")
    spec.heads = {LabelHead(request, Pool::kNone, {}, "score",
                            config.Get("token_classification_bias", true))};
  if (request.task == "ForQuestionAnswering") spec.towers[0].prefix = "transformer.";
  return spec;
}

}  // namespace torchd
