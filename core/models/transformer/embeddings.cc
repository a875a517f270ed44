#include "core/models/transformer/embeddings.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/embedding.h"
#include "ATen/ops/upsample_bicubic2d.h"
#include "absl/strings/str_cat.h"

#include "core/tensor/errors.h"

namespace torchd {
namespace {

at::Tensor LookUp(const at::Tensor& table, std::string_view name, const at::Tensor& ids) {
  if (ids.scalar_type() != at::kLong && ids.scalar_type() != at::kInt)
    RefuseInput(name, ids, "I64 or I32");
  const auto [least, most] = ids.aminmax();
  const auto lowest = least.item<int64_t>();
  const int64_t rows = table.size(0);
  if (const auto highest = most.item<int64_t>(); lowest < 0 || highest >= rows) {
    throw BadInputError(absl::StrCat("input '", name, "' holds ", lowest < 0 ? lowest : highest,
                                     "; expected 0 to ", rows - 1));
  }
  return at::embedding(table, ids);
}

class TextEmbeddings final : public Embeddings {
 public:
  TextEmbeddings(Parts& parts, const TowerSpec& tower) : spec_(std::get<TextSpec>(tower.input)) {
    const auto add = [&](const TextSpec::Table& table) {
      return table.name.empty() ? at::Tensor()
                                : parts.AddParameter(tower.prefix + table.name + ".weight",
                                                     {table.rows, tower.stack.width});
    };
    words_ = add(spec_.words);
    positions_ = add(spec_.positions);
    token_types_ = add(spec_.token_types);
  }

  // As in transformers, a family that has no token types takes them and ignores them.
  std::vector<ValueSpec> inputs() const override {
    std::vector<ValueSpec> specs;
    for (const char* name : {"input_ids", "attention_mask", "token_type_ids", "position_ids"}) {
      specs.push_back({.name = name,
                       .optional = !specs.empty(),
                       .shape = Shape{-1, -1},
                       .example = TensorType{DType::kI64, {1, 2}}});
    }
    if (!spec_.takes_position_ids) specs.pop_back();
    return specs;
  }

  Stack::Inputs Embed(const Values& given) const override {
    const at::Tensor ids = TensorNamed(given, "input_ids");
    if (ids.dim() != 2 || ids.numel() == 0)
      RefuseInput("input_ids", ids, "rows of at least one token");
    const auto like_ids = [&](const char* name, bool may_repeat) {
      at::Tensor tensor = TensorNamed(given, name);
      if (tensor.defined() && tensor.sizes() != ids.sizes() &&
          !(may_repeat && tensor.sizes() == at::IntArrayRef{1, ids.size(1)}))
        RefuseInput(name, tensor,
                    absl::StrCat("the shape of input_ids, ", Describe(ids.sizes().vec())));
      return tensor;
    };
    const at::Tensor mask = like_ids("attention_mask", false);
    const at::Tensor types = like_ids("token_type_ids", true);
    at::Tensor positions = like_ids("position_ids", true);
    if (!positions.defined()) positions = PositionsOf(ids);
    at::Tensor sum = LookUp(words_, "input_ids", ids);
    if (token_types_.defined())
      sum += types.defined() ? LookUp(token_types_, "token_type_ids", types) : token_types_[0];
    if (positions_.defined()) sum += LookUp(positions_, "position_ids", positions);
    return {sum, mask.defined() ? mask.ne(0) : mask, positions};
  }

 private:
  at::Tensor PositionsOf(const at::Tensor& ids) const {
    at::Tensor positions = at::arange(ids.size(1), ids.options().dtype(at::kLong)).unsqueeze(0);
    if (!positions_.defined()) return positions;
    const int64_t first = spec_.positions_follow.value_or(-1) + 1;
    if (spec_.positions_follow) {
      const at::Tensor is_real = ids.ne(first - 1);
      positions = is_real.cumsum(1).mul_(is_real).add_(first - 1);
    }
    const int64_t most = positions_.size(0) - first;
    if (ids.size(1) > most && positions.max().item<int64_t>() >= positions_.size(0))
      RefuseInput("input_ids", ids, absl::StrCat("at most ", most, " tokens"));
    return positions;
  }

  const TextSpec spec_;
  at::Tensor words_, positions_, token_types_;
};

class ImageEmbeddings final : public Embeddings {
 public:
  ImageEmbeddings(Parts& parts, const TowerSpec& tower)
      : spec_(std::get<ImageSpec>(tower.input)), width_(tower.stack.width) {
    const auto add = [&](const std::string& name, const Shape& sizes, size_t ones) {
      return parts.AddParameter(tower.prefix + name,
                                at::IntArrayRef(sizes).slice(spec_.is_like_clip ? ones : 0));
    };
    for (const std::string& token : spec_.tokens) tokens_.push_back(add(token, {1, 1, width_}, 2));
    const int64_t patches = (spec_.size[0] / spec_.patch[0]) * (spec_.size[1] / spec_.patch[1]);
    positions_ = add(spec_.positions, {1, std::ssize(tokens_) + patches, width_}, 1);
    patches_ = &parts.AddConvolution(
        tower.prefix + spec_.patches,
        torch::nn::Conv2dOptions(spec_.channels, width_, at::IntArrayRef(spec_.patch))
            .stride(at::IntArrayRef(spec_.patch))
            .bias(!spec_.is_like_clip));
  }

  std::vector<ValueSpec> inputs() const override {
    const auto [height, width] = spec_.size;
    // DINOv2's own size is 518, but its preprocessing gives 16 patches to a side.
    const Shape example = spec_.takes_any_size
                              ? Shape{1, spec_.channels, 16 * spec_.patch[0], 16 * spec_.patch[1]}
                              : Shape{1, spec_.channels, height, width};
    return {{.name = "pixel_values",
             .dtype = DType::kF32,
             .shape = spec_.takes_any_size ? Shape{-1, spec_.channels, -1, -1}
                                           : Shape{-1, spec_.channels, height, width},
             .example = TensorType{DType::kF32, example}}};
  }

  Stack::Inputs Embed(const Values& given) const override {
    const at::Tensor pixels = TensorNamed(given, "pixel_values");
    if (pixels.size(0) == 0 || pixels.size(2) < spec_.patch[0] || pixels.size(3) < spec_.patch[1])
      RefuseInput("pixel_values", pixels,
                  absl::StrCat("images of at least ", spec_.patch[0], " by ", spec_.patch[1]));
    const at::Tensor grid = (*patches_)(pixels);
    std::vector<at::Tensor> sequence;
    sequence.reserve(tokens_.size() + 1);
    for (const at::Tensor& token : tokens_)
      sequence.push_back(token.expand({pixels.size(0), 1, width_}));
    sequence.push_back(grid.flatten(2).transpose(1, 2));
    at::Tensor embedded = at::cat(sequence, 1);
    const bool fits = !spec_.takes_any_size ||
                      (embedded.size(1) == positions_.size(1) && pixels.size(2) == pixels.size(3));
    return {embedded.add_(fits ? positions_ : PositionsFor(grid.sizes().slice(2)))};
  }

 private:
  at::Tensor PositionsFor(at::IntArrayRef grid) const {
    const at::Tensor patches = positions_.slice(1, std::ssize(tokens_));
    const auto side = static_cast<int64_t>(std::sqrt(patches.size(1)));
    const at::Tensor resized =
        at::upsample_bicubic2d(patches.reshape({1, side, side, width_}).permute({0, 3, 1, 2}), grid,
                               /*align_corners=*/false);
    return at::cat(
        {positions_.slice(1, 0, std::ssize(tokens_)), resized.flatten(2).transpose(1, 2)}, 1);
  }

  const ImageSpec spec_;
  const int64_t width_;
  std::vector<at::Tensor> tokens_;
  at::Tensor positions_;
  const FusedLayer* patches_;
};

}  // namespace

std::unique_ptr<const Embeddings> Embeddings::Create(Parts& parts, const TowerSpec& tower) {
  if (std::holds_alternative<TextSpec>(tower.input))
    return std::make_unique<TextEmbeddings>(parts, tower);
  return std::make_unique<ImageEmbeddings>(parts, tower);
}

at::Tensor TensorNamed(const Values& inputs, std::string_view name) {
  const auto found = std::ranges::find(inputs, name, &NamedValue::name);
  return found != inputs.end() && found->tensor() != nullptr ? *found->tensor() : at::Tensor();
}

}  // namespace torchd
