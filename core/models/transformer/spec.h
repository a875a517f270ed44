// What distinguishes one family of transformers from another. Internal to core/models.
//
// A name is a path in the family's checkpoints. An empty name means that there is no such part.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/kernels/layer.h"

namespace torchd {

struct NormSpec {
  double epsilon = 1e-12;
  bool has_bias = true;
  bool is_rms = false;  // does not subtract the mean
};

// A stack of layers, each with attention and then an MLP.
struct StackSpec {
  struct Layer {
    int64_t reach = -1;    // how many tokens away a token can look; -1 is any number
    double rope_base = 0;  // 0 if positions are not rotary
    bool has_attention_norm = true;
  };
  struct Names {
    std::string input_norm;
    std::string layers;
    // These are inside each layer.
    std::vector<std::string> attention_input;  // query, key and value, or one layer for all three
    std::string query_norm, key_norm;
    std::string attention_output, attention_scale, attention_norm;
    std::vector<std::string> mlp_input;  // if gated, the gate and its operand, or one for both
    std::string mlp_output, mlp_scale, mlp_norm;

    std::string relative_bias;  // a table of attention biases by distance, as in T5
    std::string output_norm;
  };

  int64_t width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_width = 0;
  int64_t mlp_width = 0;
  int64_t relative_buckets = 0;
  std::vector<Layer> layers;
  NormSpec norm;
  Activation activation = Activation::kNone;
  bool norms_first = false;  // before attention and the MLP, and not after their residual sums
  bool is_causal = false;
  bool is_gated = false;
  bool attention_input_has_bias = true;
  bool attention_output_has_bias = true;
  bool mlp_has_bias = true;
  Names names;
};

struct TextSpec {
  struct Table {
    std::string name;
    int64_t rows = 0;
  };

  Table words, positions, token_types;
  // If set, positions count the tokens that are not this id, from the number after it.
  std::optional<int64_t> positions_follow;
  bool takes_position_ids = true;
};

struct ImageSpec {
  using Pair = std::array<int64_t, 2>;  // height and width

  int64_t channels = 3;
  Pair size{};
  Pair patch{};
  bool takes_any_size = false;  // by interpolating the positions
  // CLIP's patches have no bias, and its tokens and positions have no leading dimensions of 1.
  bool is_like_clip = false;
  std::string patches, positions;
  std::vector<std::string> tokens;  // the learned ones, which come before the patches
};

// Turns text or an image into a vector for each token.
struct TowerSpec {
  std::string prefix;  // of all its names
  std::variant<TextSpec, ImageSpec> input;
  StackSpec stack;
};

// One output.
struct HeadSpec {
  enum class Pool : uint8_t {
    kNone,
    kFirst,
    kSecond,
    kMean,
    kPatchMean,
    kFirstAndPatchMean,
    kLargestId,
    kFirstOfId,
    kLastNotOfId,
    kSentence,  // by the folder's sentence-transformers steps
  };
  struct Step {
    std::string name;
    int64_t outputs = 0;  // of a linear layer; 0 for a norm like the tower's
    Activation activation = Activation::kNone;
    bool has_bias = true;
  };

  std::string output;
  Pool pool = Pool::kNone;
  std::vector<Step> steps;
  int64_t token_id = -1;     // for the pools that look for one
  bool is_optional = false;  // a checkpoint may lack its tensors
  size_t tower = 0;
};

struct TransformerSpec {
  // A last step that makes the outputs from the heads'.
  enum class Ending : uint8_t {
    kNone,
    kSpan,        // splits the only head's two columns into start_logits and end_logits
    kAverage,     // adds `logits`, the mean of two heads
    kSimilarity,  // normalises two heads, and if both ran, adds their scaled products
  };

  std::vector<TowerSpec> towers;
  std::vector<HeadSpec> heads;
  Ending ending = Ending::kNone;
  std::vector<std::string> unused_tensors;     // see Description
  std::map<std::string, std::string> aliases;  // likewise
  std::string warning;
};

}  // namespace torchd
