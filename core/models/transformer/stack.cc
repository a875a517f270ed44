#include "core/models/transformer/stack.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "ATen/ops/addcmul.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/layer_norm.h"
#include "ATen/ops/pow.h"
#include "ATen/ops/rms_norm.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "ATen/ops/where.h"
#include "absl/strings/str_cat.h"

#include "core/kernels/operators.h"

namespace torchd {
namespace {

// Where attention has a limited reach, queries go in blocks of this many, each with only the keys
// that it can reach.
constexpr int64_t kQueryBlock = 128;

// The bias for each head, query and key. MPNet has 16 buckets in each direction, whatever the size
// of its table: one for each distance up to 8, and then wider ones up to 128.
at::Tensor RelativeBias(const at::Tensor& table, int64_t length) {
  const at::Tensor offsets = at::arange(1 - length, length, table.options().dtype(at::kLong));
  const at::Tensor distances = offsets.abs();
  const at::Tensor far =
      distances.clamp_min(8).to(at::kFloat).div(8).log().div(std::log(16.0)).mul(8);
  const at::Tensor buckets =
      at::where(distances < 8, distances, far.to(at::kLong).add(8).clamp_max(15)) +
      offsets.gt(0) * 16;
  return at::embedding(table, buckets)
      .t()
      .contiguous()
      .unfold(1, length, 1)
      .flip(1)
      .contiguous()
      .unsqueeze(0);
}

}  // namespace

Norm::Norm(Parts& parts, const std::string& path, int64_t width, const NormSpec& spec)
    : spec_(spec),
      weight_(parts.AddParameter(path + ".weight", width)),
      bias_(spec.has_bias ? parts.AddParameter(path + ".bias", width) : at::Tensor()) {}

at::Tensor Norm::operator()(const at::Tensor& x, bool is_optimized) const {
  if (!weight_.defined()) return x;
  if (is_optimized) {
    return spec_.is_rms ? RmsNorm(x, weight_, spec_.epsilon)
                        : LayerNorm(x, weight_.sizes(), weight_, bias_, spec_.epsilon);
  }
  return spec_.is_rms ? at::rms_norm(x, weight_.sizes(), weight_, spec_.epsilon)
                      : at::layer_norm(x, weight_.sizes(), weight_, bias_, spec_.epsilon);
}

// One run. If rows have lengths, their tokens are joined into a single row, without the padding.
class Stack::Pass {
 public:
  Pass(const Stack& stack, const Inputs& inputs)
      : stack_(stack),
        spec_(stack.spec_),
        inputs_(inputs),
        is_optimized_(!stack.layers_.empty() && stack.layers_[0].query_key_value->is_packed()) {}

  at::Tensor Run() {
    hidden_ = stack_.input_norm_(Joined(inputs_.embedded), is_optimized_);
    for (size_t i = 0; i < stack_.layers_.size(); ++i) {
      const Layer& layer = stack_.layers_[i];
      at::Tensor attended = Attend(layer, spec_.layers[i], InputOf(layer.attention));
      if (inputs_.needs_only_first_token && &layer == &stack_.layers_.back()) {
        attended = FirstTokens(attended);
        hidden_ = FirstTokens(hidden_);
      }
      AddBranch(layer.attention, attended);
      at::Tensor inner = (*layer.mlp_input)(InputOf(layer.mlp));
      if (spec_.is_gated) {
        const std::vector<at::Tensor> halves = inner.chunk(2, -1);
        inner = is_optimized_ ? Activate(halves[0].contiguous(), spec_.activation).mul_(halves[1])
                              : Epilogue{spec_.activation}.Apply(halves[0], {}) * halves[1];
      }
      AddBranch(layer.mlp, inner);
    }
    const bool is_shortened = inputs_.needs_only_first_token && !stack_.layers_.empty();
    hidden_ = stack_.output_norm_(hidden_, is_optimized_);
    return is_shortened ? hidden_ : Padded(hidden_);
  }

 private:
  // Some queries and the keys that they look at, as ranges of the hidden state's tokens.
  struct Piece {
    int64_t first_query, queries, first_key, keys;
    std::optional<at::Tensor> mask;
    bool is_causal = false;
  };

  at::Tensor Joined(const at::Tensor& padded) const {
    if (inputs_.lengths.empty()) return padded;
    std::vector<at::Tensor> rows;
    for (const int64_t length : inputs_.lengths)
      rows.push_back(padded.narrow(0, std::ssize(rows) % padded.size(0), 1).narrow(1, 0, length));
    return at::cat(rows, 1);
  }

  at::Tensor Padded(const at::Tensor& joined) const {
    if (inputs_.lengths.empty()) return joined;
    at::Tensor padded = joined.new_zeros(inputs_.embedded.sizes());
    for (int64_t row = 0, start = 0; const int64_t length : inputs_.lengths) {
      padded[row++].narrow(0, 0, length).copy_(joined[0].narrow(0, start, length));
      start += length;
    }
    return padded;
  }

  // Rows by 1 by width.
  at::Tensor FirstTokens(const at::Tensor& joined) const {
    if (inputs_.lengths.empty()) return joined.narrow(1, 0, 1).contiguous();
    std::vector<int64_t> starts(inputs_.lengths.size());
    std::exclusive_scan(inputs_.lengths.begin(), inputs_.lengths.end(), starts.begin(), int64_t{0});
    return joined[0].index_select(0, at::tensor(starts).to(joined.device())).unsqueeze(1);
  }

  at::Tensor InputOf(const Branch& branch) const {
    return spec_.norms_first ? branch.norm(hidden_, is_optimized_) : hidden_;
  }

  void AddBranch(const Branch& branch, const at::Tensor& x) {
    hidden_ = branch.scale.defined() ? at::addcmul(hidden_, (*branch.output)(x), branch.scale)
                                     : (*branch.output)(x, hidden_);
    if (!spec_.norms_first) hidden_ = branch.norm(hidden_, is_optimized_);
  }

  at::Tensor Attend(const Layer& layer, const StackSpec::Layer& own, const at::Tensor& x) {
    const at::Tensor all = (*layer.query_key_value)(x).unflatten(2, {-1, spec_.head_width});
    std::vector<at::Tensor> parts =
        all.split_with_sizes({spec_.heads, spec_.key_heads, spec_.key_heads}, 2);
    parts[0] = Rotated(layer.query_norm(parts[0], is_optimized_), own.rope_base);
    parts[1] = Rotated(layer.key_norm(parts[1], is_optimized_), own.rope_base);
    const bool has_groups = spec_.key_heads != spec_.heads;
    std::vector<at::Tensor> attended;
    for (const Piece& piece : PiecesFor(own.reach)) {
      const at::Tensor query = parts[0].narrow(1, piece.first_query, piece.queries).transpose(1, 2);
      const at::Tensor key = parts[1].narrow(1, piece.first_key, piece.keys).transpose(1, 2);
      const at::Tensor value = parts[2].narrow(1, piece.first_key, piece.keys).transpose(1, 2);
      const at::Tensor heads =
          is_optimized_ ? Attention(query, key, value, piece.mask, 0, piece.is_causal, {},
                                    has_groups, layer.query_key_value->precision())
                        : at::scaled_dot_product_attention(query, key, value, piece.mask, 0,
                                                           piece.is_causal, {}, has_groups);
      attended.push_back(heads.transpose(1, 2).flatten(2));
    }
    return attended.size() == 1 ? attended[0] : at::cat(attended, 1);
  }

  // `x` is rows by tokens by heads by the head's width.
  at::Tensor Rotated(const at::Tensor& x, double base) {
    if (base == 0) return x;
    auto& [cosines, sines] = rotations_[base];
    if (!cosines.defined()) {
      const at::Tensor steps = at::arange(0, spec_.head_width, 2, x.options()) / spec_.head_width;
      const at::Tensor angles = (Joined(inputs_.positions).to(at::kFloat).unsqueeze(2) *
                                 at::pow(base, steps).reciprocal())
                                    .unsqueeze(2);
      cosines = angles.cos().repeat({1, 1, 1, 2});
      sines = at::cat({-angles.sin(), angles.sin()}, 3);
    }
    return x.roll(spec_.head_width / 2, 3).mul_(sines).addcmul_(x, cosines);
  }

  const std::vector<Piece>& PiecesFor(int64_t reach) {
    std::vector<Piece>& pieces = pieces_[reach];
    if (!pieces.empty()) return pieces;
    const int64_t longest = inputs_.embedded.size(1);
    if (stack_.relative_bias_.defined() && !bias_.defined())
      bias_ = RelativeBias(stack_.relative_bias_, longest);
    if (inputs_.lengths.empty()) AddPieces(0, longest, inputs_.mask, reach, pieces);
    for (int64_t row = 0, start = 0; const int64_t length : inputs_.lengths) {
      AddPieces(start, length,
                inputs_.mask.defined() ? inputs_.mask.narrow(0, row++, 1).narrow(1, 0, length)
                                       : at::Tensor(),
                reach, pieces);
      start += length;
    }
    return pieces;
  }

  // For the sequences of `length` tokens that begin at `start`.
  void AddPieces(int64_t start, int64_t length, at::Tensor mask, int64_t reach,
                 std::vector<Piece>& pieces) const {
    if (mask.defined() && mask.all().item<bool>()) mask.reset();
    const bool has_band = (reach >= 0 && reach < length - 1) || (spec_.is_causal && mask.defined());
    const int64_t back = reach >= 0 ? std::min(reach, length) : length;
    const int64_t ahead = spec_.is_causal ? 0 : back;
    const int64_t block = has_band ? kQueryBlock : length;
    for (int64_t first = 0; first < length; first += block) {
      const int64_t queries = std::min(block, length - first);
      const int64_t first_key = std::max<int64_t>(0, first - back);
      const int64_t keys = std::min(length, first + queries + ahead) - first_key;
      at::Tensor allowed =
          mask.defined() ? mask.narrow(1, first_key, keys).unsqueeze(1).unsqueeze(1) : mask;
      if (has_band) {
        const at::Tensor band = hidden_.new_ones({1, 1, queries, keys}, at::kBool)
                                    .tril_(first - first_key + ahead)
                                    .triu_(first - first_key - back);
        allowed = allowed.defined() ? allowed & band : band;
      }
      if (bias_.defined()) {
        const at::Tensor bias = bias_.narrow(2, first, queries).narrow(3, first_key, keys);
        allowed = allowed.defined() ? at::where(allowed, bias, std::numeric_limits<float>::lowest())
                                    : bias;
      }
      pieces.push_back({start + first, queries, start + first_key, keys,
                        allowed.defined() ? std::optional(allowed) : std::nullopt,
                        spec_.is_causal && !has_band});
    }
  }

  const Stack& stack_;
  const StackSpec& spec_;
  const Inputs& inputs_;
  const bool is_optimized_;
  at::Tensor hidden_;
  at::Tensor bias_;
  std::map<int64_t, std::vector<Piece>> pieces_;                   // by reach
  std::map<double, std::pair<at::Tensor, at::Tensor>> rotations_;  // by base
};

Stack::Stack(Parts& parts, const std::string& prefix, StackSpec spec) : spec_(std::move(spec)) {
  const StackSpec::Names& names = spec_.names;
  if (!names.input_norm.empty())
    input_norm_ = Norm(parts, prefix + names.input_norm, spec_.width, spec_.norm);
  for (const StackSpec::Layer& layer : spec_.layers)
    layers_.push_back(
        AddLayer(parts, absl::StrCat(prefix, names.layers, ".", layers_.size(), "."), layer));
  if (!names.relative_bias.empty())
    relative_bias_ = parts.AddParameter(prefix + names.relative_bias + ".weight",
                                        {spec_.relative_buckets, spec_.heads});
  if (!names.output_norm.empty())
    output_norm_ = Norm(parts, prefix + names.output_norm, spec_.width, spec_.norm);
}

Stack::Layer Stack::AddLayer(Parts& parts, const std::string& prefix,
                             const StackSpec::Layer& own) const {
  const StackSpec::Names& names = spec_.names;
  const auto norm = [&](const std::string& name, int64_t width) {
    return name.empty() ? Norm() : Norm(parts, prefix + name, width, spec_.norm);
  };
  // One layer for each of `widths`, or a single layer for all of them.
  const auto joined = [&](const std::vector<std::string>& paths, const std::vector<int64_t>& widths,
                          bool has_bias, Activation activation) {
    std::vector<std::pair<std::string, int64_t>> layers;
    for (size_t i = 0; i < widths.size(); ++i) {
      if (i < paths.size()) layers.emplace_back(prefix + paths[i], 0);
      layers.back().second += widths[i];
    }
    return &parts.AddLinear(layers, spec_.width, has_bias, activation);
  };
  const auto branch = [&](const std::string& output, int64_t inputs, bool has_bias,
                          const std::string& scale, const std::string& norm_name) {
    return Branch{&parts.AddLinear({{prefix + output, spec_.width}}, inputs, has_bias),
                  scale.empty() ? at::Tensor() : parts.AddParameter(prefix + scale, spec_.width),
                  norm(norm_name, spec_.width)};
  };
  const int64_t queries = spec_.heads * spec_.head_width;
  const int64_t keys = spec_.key_heads * spec_.head_width;
  Layer layer;
  layer.query_key_value = joined(names.attention_input, {queries, keys, keys},
                                 spec_.attention_input_has_bias, Activation::kNone);
  layer.query_norm = norm(names.query_norm, spec_.head_width);
  layer.key_norm = norm(names.key_norm, spec_.head_width);
  layer.attention =
      branch(names.attention_output, queries, spec_.attention_output_has_bias,
             names.attention_scale, own.has_attention_norm ? names.attention_norm : "");
  layer.mlp_input =
      joined(names.mlp_input, std::vector(spec_.is_gated ? 2 : 1, spec_.mlp_width),
             spec_.mlp_has_bias, spec_.is_gated ? Activation::kNone : spec_.activation);
  layer.mlp = branch(names.mlp_output, spec_.mlp_width, spec_.mlp_has_bias, names.mlp_scale,
                     names.mlp_norm);
  return layer;
}

at::Tensor Stack::Run(const Inputs& inputs) const { return Pass(*this, inputs).Run(); }

}  // namespace torchd
