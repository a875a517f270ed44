// Describes transformers' model classes as a TransformerSpec. Internal to core/models.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/models/settings.h"
#include "core/models/transformer/spec.h"

namespace torchd {

// A class's name in two parts, such as "Roberta" and "ForTokenClassification".
struct TransformerClass {
  std::string family;
  std::string task;
};

// Nullopt if the config's class is not built in. May throw.
std::optional<TransformerClass> FindTransformerClass(const Options& config);

bool IsBuiltInModelType(std::string_view type);

// What a sentence model needs of its encoder, whatever class that has.
enum class EncoderUse : uint8_t { kWhole, kWithoutHead, kWithoutHeadOrPrefix };

// Throws for a setting that is not built in.
TransformerSpec SpecOf(const TransformerClass& which, const ModelSettings& settings,
                       EncoderUse use);

// Helpers for the families, which text_families.cc and image_families.cc describe.

struct FamilyRequest {
  const ModelSettings& settings;
  std::string_view task;  // "Model" for any class that is served without its head
  // What the class puts before the names of its base model. Empty, or ends in a dot.
  std::string prefix;
};

// The usual keys for sizes, and their defaults in one family.
struct UsualSizes {
  int64_t width = 768, layers = 12, heads = 12, mlp_width = 3072;
  const char* width_key = "hidden_size";
  const char* layers_key = "num_hidden_layers";
  const char* heads_key = "num_attention_heads";
  const char* mlp_key = "intermediate_size";
};

// Reads the sizes, and refuses settings that would change the direction of attention.
StackSpec StackOf(const ModelSettings& settings, const UsualSizes& sizes = {},
                  bool is_causal = false);

// A head whose last step gives one value for each label.
HeadSpec LabelHead(const FamilyRequest& request, HeadSpec::Pool pool,
                   std::vector<HeadSpec::Step> steps, const std::string& name = "classifier",
                   bool has_bias = true);

TransformerSpec Bert(const FamilyRequest& request);
TransformerSpec Roberta(const FamilyRequest& request);
TransformerSpec DistilBert(const FamilyRequest& request);
TransformerSpec MpNet(const FamilyRequest& request);
TransformerSpec ModernBert(const FamilyRequest& request);
TransformerSpec Qwen3(const FamilyRequest& request);
TransformerSpec Vit(const FamilyRequest& request);
TransformerSpec Deit(const FamilyRequest& request);
TransformerSpec Dinov2(const FamilyRequest& request);
TransformerSpec Clip(const FamilyRequest& request);

}  // namespace torchd
