#include "core/models/bert_encoder.h"

#include <array>

#include "absl/strings/str_cat.h"

#include "core/kernels/operators.h"
#include "core/models/catalog.h"
#include "core/module/eager/fused.h"
#include "core/module/value.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

namespace nn = torch::nn;

constexpr int64_t kMaxLayers = 1024;

// transformers' BertModel ignores keys that it does not know, and so does this one.
void RefuseOtherCode(const Options& config) {
  config.AllowUnknownKeys();
  for (const char* key : {"is_decoder", "is_causal", "add_cross_attention"}) {
    if (config.Get(key, false)) RefuseOption(config, key);
  }
  for (const char* key : {"auto_map", "pruned_heads", "quantization_config"}) {
    if (config.Has(key) && !config.Get<Options>(key).Keys().empty()) RefuseOption(config, key);
  }
  if (config.Get<std::string>("position_embedding_type", "absolute") != "absolute")
    RefuseOption(config, "position_embedding_type");
}

[[noreturn]] void RefuseInput(std::string_view name, const at::Tensor& tensor,
                              std::string_view expected) {
  throw BadInputError(
      absl::StrCat("input '", name, "' is ", Describe(Value(tensor)), "; expected ", expected));
}

at::Tensor LookUp(nn::Embedding& table, std::string_view name, const at::Tensor& ids) {
  if (ids.scalar_type() != at::kLong && ids.scalar_type() != at::kInt)
    RefuseInput(name, ids, "I64 or I32");
  const auto [least, most] = ids.aminmax();
  const auto lowest = least.item<int64_t>();
  const int64_t rows = table->weight.size(0);
  if (const auto highest = most.item<int64_t>(); lowest < 0 || highest >= rows) {
    throw BadInputError(absl::StrCat("input '", name, "' holds ", lowest < 0 ? lowest : highest,
                                     "; expected 0 to ", rows - 1));
  }
  return table(ids);
}

nn::Linear AddLinear(nn::Module& owner, const char* name, int64_t inputs, int64_t outputs) {
  return owner.register_module(name, nn::Linear(inputs, outputs));
}

}  // namespace

BertEncoder::BertEncoder(const Options& config, nn::Module& owner, FusedLayers& fused)
    : fused_(fused),
      width_(config.Size("hidden_size", 1, 768)),
      heads_(config.Size("num_attention_heads", 1, 12)),
      epsilon_(config.Get("layer_norm_eps", 1e-12)),
      activation_(FindActivation(config)) {
  RefuseOtherCode(config);
  if (width_ % heads_ != 0) config.Refuse("num_attention_heads", "it must divide hidden_size");
  const int64_t depth = config.Size("num_hidden_layers", 0, 12);
  if (depth > kMaxLayers)
    config.Refuse("num_hidden_layers", absl::StrCat("the limit is ", kMaxLayers));

  nn::Module& embeddings = AddGroup(owner, "embeddings", "BertEmbeddings");
  const auto table = [&](const char* name, const char* size, int64_t fallback) {
    return embeddings.register_module(name, nn::Embedding(config.Size(size, 1, fallback), width_));
  };
  words_ = table("word_embeddings", "vocab_size", 30522);
  positions_ = table("position_embeddings", "max_position_embeddings", 512);
  token_types_ = table("token_type_embeddings", "type_vocab_size", 2);
  norm_ = AddNorm(embeddings);
  nn::Module& layers = AddGroup(AddGroup(owner, "encoder", "BertEncoder"), "layer", "ModuleList");
  for (int64_t i = 0; i < depth; ++i) {
    layers_.push_back(AddLayer(AddGroup(layers, absl::StrCat(i), "BertLayer"),
                               config.Size("intermediate_size", 1, 3072)));
  }
}

std::map<std::string, std::string> BertEncoder::Computation() const {
  constexpr std::array kActivations = {"none", "relu", "gelu", "gelu_new", "silu", "tanh"};
  return {{"hidden_size", absl::StrCat(width_)},
          {"num_attention_heads", absl::StrCat(heads_)},
          {"num_hidden_layers", absl::StrCat(layers_.size())},
          {"layer_norm_eps", absl::StrCat(epsilon_)},
          {"hidden_act", kActivations.at(static_cast<size_t>(activation_))}};
}

Activation BertEncoder::FindActivation(const Options& config) {
  using enum Activation;
  const std::map<std::string, Activation> known = {{"gelu", kGelu},
                                                   {"gelu_python", kGelu},
                                                   {"gelu_new", kGeluTanh},
                                                   {"gelu_fast", kGeluTanh},
                                                   {"gelu_pytorch_tanh", kGeluTanh},
                                                   {"relu", kRelu},
                                                   {"silu", kSilu},
                                                   {"swish", kSilu},
                                                   {"tanh", kTanh}};
  const auto found = known.find(config.Get<std::string>("hidden_act", "gelu"));
  if (found == known.end()) RefuseOption(config, "hidden_act");
  return found->second;
}

nn::LayerNorm BertEncoder::AddNorm(nn::Module& owner) const {
  return owner.register_module("LayerNorm",
                               nn::LayerNorm(nn::LayerNormOptions({width_}).eps(epsilon_)));
}

BertEncoder::Output BertEncoder::AddOutput(nn::Module& owner, int64_t inputs) const {
  nn::Module& output = AddGroup(owner, "output", "BertOutput");
  const std::vector dense = {AddLinear(output, "dense", inputs, width_)};
  return {&fused_.emplace_back(dense, Activation::kNone), AddNorm(output)};
}

BertEncoder::Layer BertEncoder::AddLayer(nn::Module& owner, int64_t intermediate_size) const {
  nn::Module& attention = AddGroup(owner, "attention", "BertAttention");
  nn::Module& self = AddGroup(attention, "self", "BertSelfAttention");
  std::vector<nn::Linear> parts;
  for (const char* name : {"query", "key", "value"})
    parts.push_back(AddLinear(self, name, width_, width_));
  const FusedLayer& joined = fused_.emplace_back(parts, Activation::kNone);
  const Output attended = AddOutput(attention, width_);
  parts = {AddLinear(AddGroup(owner, "intermediate", "BertIntermediate"), "dense", width_,
                     intermediate_size)};
  return {&joined, attended, &fused_.emplace_back(parts, activation_),
          AddOutput(owner, intermediate_size)};
}

at::Tensor BertEncoder::Embed(const Inputs& inputs) {
  const at::Tensor& ids = inputs.input_ids;
  if (ids.dim() != 2 || ids.numel() == 0)
    RefuseInput("input_ids", ids, "rows of at least one token");
  const int64_t length = ids.size(1);
  if (!inputs.position_ids && length > positions_->weight.size(0))
    RefuseInput("input_ids", ids, absl::StrCat("at most ", positions_->weight.size(0), " tokens"));
  const auto check = [&](const char* name, const std::optional<at::Tensor>& given,
                         bool may_repeat) {
    if (given && given->sizes() != ids.sizes() &&
        !(may_repeat && given->sizes() == at::IntArrayRef{1, length})) {
      RefuseInput(name, *given,
                  absl::StrCat("the shape of input_ids, ", Describe(ids.sizes().vec())));
    }
  };
  check("attention_mask", inputs.attention_mask, false);
  check("token_type_ids", inputs.token_type_ids, true);
  check("position_ids", inputs.position_ids, true);

  at::Tensor sum = LookUp(words_, "input_ids", ids);
  sum += inputs.token_type_ids ? LookUp(token_types_, "token_type_ids", *inputs.token_type_ids)
                               : token_types_->weight[0];
  sum += inputs.position_ids ? LookUp(positions_, "position_ids", *inputs.position_ids)
                             : positions_->weight.narrow(0, 0, length);
  return norm_(sum);
}

at::Tensor BertEncoder::Attend(const Layer& layer, const at::Tensor& projected,
                               const std::optional<at::Tensor>& mask) const {
  const std::vector<at::Tensor> parts =
      projected.unflatten(2, {3, heads_, -1}).permute({2, 0, 3, 1, 4}).unbind();
  const at::Tensor by_head =
      layer.query_key_value->is_packed()
          ? Attention(parts[0], parts[1], parts[2], mask)
          : at::scaled_dot_product_attention(parts[0], parts[1], parts[2], mask);
  return by_head.transpose(1, 2).flatten(2);
}

// `projected` is a single row that concatenates every row's tokens, without padding.
at::Tensor BertEncoder::AttendByRow(const Layer& layer, const at::Tensor& projected,
                                    const std::optional<at::Tensor>& mask,
                                    RowLengths lengths) const {
  std::vector<at::Tensor> rows;
  int64_t start = 0;
  for (const int64_t length : lengths) {
    std::optional<at::Tensor> own_mask;
    if (mask) own_mask = mask->narrow(0, std::ssize(rows), 1).narrow(3, 0, length);
    rows.push_back(Attend(layer, projected.narrow(1, start, length), own_mask));
    start += length;
  }
  return at::cat(rows, 1);
}

at::Tensor BertEncoder::Encode(const Inputs& inputs) {
  at::Tensor embedded = Embed(inputs);
  std::optional<at::Tensor> mask;
  if (inputs.attention_mask) mask = inputs.attention_mask->ne(0).unsqueeze(1).unsqueeze(1);
  const at::IntArrayRef lengths(inputs.lengths.data(), inputs.lengths.size());
  std::vector<at::Tensor> real_tokens;  // views of `embedded`
  for (const int64_t length : lengths)
    real_tokens.push_back(embedded.narrow(0, std::ssize(real_tokens), 1).narrow(1, 0, length));

  at::Tensor hidden = lengths.empty() ? embedded : at::cat(real_tokens, 1);
  const auto add_to_hidden = [&](Output& output, const at::Tensor& x) {
    hidden = output.norm((*output.dense)(x, hidden));
  };
  for (Layer& layer : layers_) {
    const at::Tensor projected = (*layer.query_key_value)(hidden);
    add_to_hidden(layer.attended, lengths.empty()
                                      ? Attend(layer, projected, mask)
                                      : AttendByRow(layer, projected, mask, inputs.lengths));
    add_to_hidden(layer.output, (*layer.intermediate)(hidden));
  }
  if (lengths.empty()) return hidden;
  embedded.zero_();
  const std::vector<at::Tensor> rows = hidden.split_with_sizes(lengths, 1);
  for (size_t row = 0; row < rows.size(); ++row) real_tokens[row].copy_(rows[row]);
  return embedded;
}

}  // namespace torchd
