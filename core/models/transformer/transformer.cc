#include "core/models/transformer/transformer.h"

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/tensor.h"
#include "absl/base/no_destructor.h"

#include "core/models/catalog.h"
#include "core/models/sentence_steps.h"
#include "core/models/transformer/embeddings.h"
#include "core/models/transformer/families.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

using Pool = HeadSpec::Pool;
using Ending = TransformerSpec::Ending;

// What one tower made of a batch.
struct Encoded {
  at::Tensor hidden;
  at::Tensor ids;      // -1 where the batch was padded; undefined for images
  at::Tensor is_real;  // false there, and where the attention mask is 0
};

// True for the tokens that each row had before the batch was padded.
at::Tensor Unpadded(const at::Tensor& ids, RowLengths lengths) {
  const at::TensorOptions options = ids.options().dtype(at::kLong);
  return at::arange(ids.size(1), options) <
         at::tensor(at::IntArrayRef(lengths.data(), lengths.size()), options).unsqueeze(1);
}

// The length of each row up to its last token that the mask lets through. Empty if none is shorter.
// REQUIRES: `mask` is on the CPU.
std::vector<int64_t> LengthsOfMask(const at::Tensor& mask) {
  const at::Tensor lengths = (mask * at::arange(1, mask.size(1) + 1)).amax(1).clamp_min(1);
  const std::span values(lengths.const_data_ptr<int64_t>(), lengths.size(0));
  if (std::ranges::min(values) == mask.size(1)) return {};
  return {values.begin(), values.end()};
}

at::Tensor Pooled(const HeadSpec& head, const Encoded& encoded) {
  const auto& [hidden, ids, is_real] = encoded;
  const auto at_largest = [&](const at::Tensor& scores) {
    return hidden.take_along_dim(scores.argmax(1).view({-1, 1, 1}), 1).squeeze(1);
  };
  switch (head.pool) {
    case Pool::kFirst:
    case Pool::kSecond:
      return hidden.select(1, head.pool == Pool::kFirst ? 0 : 1);
    case Pool::kMean:
      return (hidden * is_real.unsqueeze(2)).sum(1) / is_real.sum(1, /*keepdim=*/true);
    case Pool::kPatchMean:
      return hidden.slice(1, 1).mean(1);
    case Pool::kFirstAndPatchMean:
      return at::cat({hidden.select(1, 0), hidden.slice(1, 1).mean(1)}, 1);
    case Pool::kLargestId:
      return at_largest(ids);
    case Pool::kFirstOfId:
      return at_largest(ids.eq(head.token_id).to(at::kInt));
    case Pool::kLastNotOfId:
      return at_largest(at::arange(ids.size(1), ids.options()) *
                        (ids.ne(head.token_id) & ids.ge(0)));
    default:
      return hidden;
  }
}

class Transformer final : public torch::nn::Module, public BuiltIn, public TakesHints {
 public:
  explicit Transformer(const Options& config)
      : torch::nn::Module(ArchitectureName(config)), sentence_(SentenceSteps::From(config)) {
    const EncoderUse use = !sentence_                 ? EncoderUse::kWhole
                           : sentence_->has_weights() ? EncoderUse::kWithoutHeadOrPrefix
                                                      : EncoderUse::kWithoutHead;
    spec_ = SpecOf(*FindTransformerClass(config), ModelSettings(config, computation), use);
    Parts parts(*this, fused);
    for (const TowerSpec& tower : spec_.towers)
      towers_.push_back(
          {Embeddings::Create(parts, tower), Stack(parts, tower.prefix, tower.stack)});
    const bool reads_text = std::holds_alternative<TextSpec>(spec_.towers[0].input);
    if (sentence_) {
      if (!reads_text || towers_.size() > 1) RefuseOption(config, kSentenceModulesKey);
      computation.merge(sentence_->Computation());
      spec_.heads.push_back({"sentence_embedding", Pool::kSentence});
    }
    for (const HeadSpec& head : spec_.heads) heads_.push_back(AddHead(parts, head));
    if (spec_.ending == Ending::kSimilarity) logit_scale_ = parts.AddParameter("logit_scale", {});
    if (!reads_text) return;
    padding.is_free = true;
    for (const ValueSpec& input : InputsOf(towers_[0])) padding.inputs[input.name] = Pad();
    for (const ValueSpec& output : Outputs()) {
      if (std::ranges::count(*output.shape, -1) > 1 && !output.optional)
        padding.outputs[output.name] = {1};
    }
  }

  Description Describe() const {
    Description description{
        .outputs = Outputs(), .unused_tensors = spec_.unused_tensors, .aliases = spec_.aliases};
    for (const Tower& tower : towers_) {
      for (ValueSpec& input : InputsOf(tower)) {
        input.optional |= towers_.size() > 1;
        description.inputs.push_back(std::move(input));
      }
    }
    for (const HeadSpec& head : spec_.heads) {
      if (head.is_optional) description.optional_tensors.push_back(head.steps[0].name + ".*");
    }
    if (sentence_) description.aliases.merge(sentence_->Aliases());
    if (!spec_.warning.empty()) description.warnings = {spec_.warning};
    description.has_independent_rows = spec_.ending != Ending::kSimilarity;
    return description;
  }

  Values Forward(const Values& inputs, const RunHints& hints) override {
    // An ending makes its outputs from all the heads'.
    const auto is_wanted = [&](const HeadSpec& head) {
      return spec_.ending != Ending::kNone || IsWanted(hints.outputs, head.output);
    };
    Shortcuts shortcuts{hints.lengths};
    for (const HeadSpec& head : spec_.heads) {
      if (!is_wanted(head)) continue;
      shortcuts.needs_only_first_token &= head.pool == Pool::kFirst;
      shortcuts.skips_masked_tokens &=
          head.pool == Pool::kFirst || head.pool == Pool::kMean || head.pool == Pool::kSentence;
    }
    std::vector<Encoded> encoded;
    encoded.reserve(towers_.size());
    for (size_t i = 0; i < towers_.size(); ++i) encoded.push_back(Encode(i, inputs, shortcuts));
    if (std::ranges::none_of(encoded, [](const Encoded& each) { return each.hidden.defined(); }))
      throw BadInputError("input 'input_ids' or 'pixel_values' is needed");
    Values outputs;
    for (size_t i = 0; i < heads_.size(); ++i) {
      const HeadSpec& head = spec_.heads[i];
      const Encoded& own = encoded[head.tower];
      if (!own.hidden.defined() || !is_wanted(head) ||
          (head.is_optional && !heads_[i].first_layer->has_weights()))
        continue;
      at::Tensor x = head.pool == Pool::kSentence
                         ? sentence_->Run(own.hidden, own.is_real, PoolingMask(inputs, own))
                         : Pooled(head, own);
      for (const auto& step : heads_[i].steps) x = step(x);
      outputs.push_back({head.output, x});
    }
    return spec_.ending == Ending::kNone ? outputs : Ended(std::move(outputs));
  }

 private:
  struct Tower {
    std::unique_ptr<const Embeddings> embeddings;
    Stack stack;
  };
  struct Head {
    std::vector<std::function<at::Tensor(const at::Tensor&)>> steps;
    const FusedLayer* first_layer = nullptr;
    int64_t width = 0;
  };

  // Work that no wanted output depends on.
  struct Shortcuts {
    RowLengths lengths;
    bool skips_masked_tokens = true;  // at the end of a row
    bool needs_only_first_token = true;
  };

  static at::Tensor PoolingMask(const Values& inputs, const Encoded& encoded) {
    const at::Tensor mask = TensorNamed(inputs, "pooling_mask");
    if (mask.defined() && mask.sizes() != encoded.is_real.sizes())
      RefuseInput("pooling_mask", mask, "the shape of input_ids");
    return mask.defined() ? encoded.is_real & mask.ne(0) : encoded.is_real;
  }

  // The tower's own, and the mask for a pooling that leaves out a prompt.
  std::vector<ValueSpec> InputsOf(const Tower& tower) const {
    std::vector<ValueSpec> inputs = tower.embeddings->inputs();
    if (sentence_ && !sentence_->includes_prompt())
      inputs.push_back({.name = "pooling_mask", .optional = true, .shape = Shape{-1, -1}});
    return inputs;
  }

  Head AddHead(Parts& parts, const HeadSpec& spec) {
    const StackSpec& stack = spec_.towers[spec.tower].stack;
    Head head{.width = stack.width * (spec.pool == Pool::kFirstAndPatchMean ? 2 : 1)};
    if (spec.pool == Pool::kSentence) head.width = sentence_->AddLayers(parts, stack.width);
    for (const auto& [name, outputs, activation, has_bias] : spec.steps) {
      if (outputs == 0) {
        head.steps.emplace_back(Norm(parts, name, head.width, stack.norm));
        continue;
      }
      FusedLayer& layer = parts.AddLinear({{name, outputs}}, std::exchange(head.width, outputs),
                                          has_bias, activation);
      if (head.first_layer == nullptr) head.first_layer = &layer;
      head.steps.emplace_back([&layer](const at::Tensor& x) { return layer(x); });
    }
    return head;
  }

  std::vector<ValueSpec> Outputs() const {
    std::vector<ValueSpec> outputs;
    const auto add = [&](const std::string& name, Shape shape, bool optional = false) {
      outputs.push_back(
          {.name = name, .optional = optional, .dtype = DType::kF32, .shape = std::move(shape)});
    };
    if (spec_.ending == Ending::kSpan) {
      for (const char* name : {"start_logits", "end_logits"}) add(name, {-1, -1});
      return outputs;
    }
    for (size_t i = 0; const HeadSpec& head : spec_.heads) {
      const int64_t width = heads_[i++].width;
      add(head.output, head.pool == Pool::kNone ? Shape{-1, -1, width} : Shape{-1, width},
          head.is_optional || towers_.size() > 1);
    }
    if (spec_.ending == Ending::kAverage) add("logits", {-1, heads_[0].width});
    if (spec_.ending == Ending::kSimilarity) {
      for (const char* name : {"logits_per_image", "logits_per_text"})
        add(name, {-1, -1}, /*optional=*/true);
    }
    return outputs;
  }

  // Everything in the result is undefined if the request has no input for this tower.
  Encoded Encode(size_t index, const Values& inputs, const Shortcuts& shortcuts) const {
    const RowLengths lengths = shortcuts.lengths;
    const bool reads_text = std::holds_alternative<TextSpec>(spec_.towers[index].input);
    const at::Tensor given = TensorNamed(inputs, reads_text ? "input_ids" : "pixel_values");
    if (!given.defined()) return {};
    const Tower& tower = towers_[index];
    Stack::Inputs embedded = tower.embeddings->Embed(inputs);
    embedded.needs_only_first_token = shortcuts.needs_only_first_token;
    if (!reads_text) return {tower.stack.Run(embedded)};
    Encoded encoded{.ids = given, .is_real = embedded.mask};
    if (!lengths.empty()) encoded.ids = given.where(Unpadded(given, lengths), -1);
    if (!encoded.is_real.defined()) encoded.is_real = encoded.ids.ge(0);
    // transformers 5 would read them as several texts in one row, and its earlier releases as one.
    if (const at::Tensor positions = TensorNamed(inputs, "position_ids");
        positions.defined() && !embedded.mask.defined() &&
        (positions.expand_as(given).diff().ne(1) & encoded.is_real.slice(1, 1)).any().item<bool>())
      throw BadInputError("input 'position_ids' restarts or jumps, so 'attention_mask' is needed");
    std::vector<int64_t> own_lengths;
    if (given.is_cpu()) {
      if (embedded.mask.defined() && shortcuts.skips_masked_tokens)
        own_lengths = LengthsOfMask(embedded.mask);
      embedded.lengths = own_lengths.empty() ? lengths : own_lengths;
    } else if (!lengths.empty()) {
      // Skipping the padding would cost an accelerator a kernel launch for each row and layer.
      embedded.mask = encoded.is_real;
    }
    encoded.hidden = tower.stack.Run(embedded);
    return encoded;
  }

  Values Ended(Values outputs) const {
    const at::Tensor first = *outputs[0].tensor();
    if (spec_.ending == Ending::kSpan)
      return {{"start_logits", first.select(2, 0)}, {"end_logits", first.select(2, 1)}};
    if (spec_.ending == Ending::kAverage)
      outputs.push_back({"logits", (first + *outputs[1].tensor()) / 2});
    if (spec_.ending != Ending::kSimilarity) return outputs;
    for (NamedValue& output : outputs)
      output.value = *output.tensor() / output.tensor()->norm(2, {1}, /*keepdim=*/true);
    if (outputs.size() == 1) return outputs;
    const at::Tensor per_text =
        outputs[0].tensor()->mm(outputs[1].tensor()->t()) * logit_scale_.exp();
    outputs.insert(outputs.end(),
                   {{"logits_per_image", per_text.t()}, {"logits_per_text", per_text}});
    return outputs;
  }

  std::optional<SentenceSteps> sentence_;
  TransformerSpec spec_;
  std::vector<Tower> towers_;
  std::vector<Head> heads_;  // for each of the spec's
  at::Tensor logit_scale_;
};

}  // namespace

const Architecture* FindTransformer(const Options& config) {
  static const absl::NoDestructor<Architecture> architecture(Architecture{
      .build = [](const Options& options) { return std::make_shared<Transformer>(options); },
      .describe =
          [](const torch::nn::Module& module) {
            return dynamic_cast<const Transformer&>(module).Describe();
          },
      .forward =
          [](torch::nn::Module& module, const Values& inputs) {
            return dynamic_cast<Transformer&>(module).Forward(inputs, {});
          },
      .stateless = true});
  return FindTransformerClass(config) ? architecture.get() : nullptr;
}

}  // namespace torchd
