#include "core/models/bert.h"

#include <optional>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"

#include "core/models/bert_encoder.h"
#include "core/models/catalog.h"
#include "core/models/sentence_pooling.h"
#include "core/module/eager/fused.h"
#include "core/module/eager/register.h"

namespace torchd {
namespace {

namespace nn = torch::nn;

enum class Head : uint8_t { kNone, kSequence, kTokens };

std::optional<Head> HeadOf(std::string_view architecture) {
  if (architecture == "BertForSequenceClassification") return Head::kSequence;
  if (architecture == "BertForTokenClassification") return Head::kTokens;
  // Pre-trained checkpoints are published with their pre-training heads. AutoModel drops them too.
  if (architecture == "BertModel" || architecture == "BertForMaskedLM" ||
      architecture == "BertForPreTraining") {
    return Head::kNone;
  }
  return std::nullopt;
}

int64_t LabelCount(const Options& config) {
  if (config.Has("id2label")) return std::ssize(config.Get<Options>("id2label").Keys());
  return config.Size("num_labels", 1, 2);
}

// Nonzero for real tokens, and zero for padding.
at::Tensor MaskOf(const BertEncoder::Inputs& inputs) {
  if (inputs.attention_mask) return inputs.attention_mask->ne(0);
  at::Tensor mask = at::ones_like(inputs.input_ids);
  int64_t row = 0;
  for (const int64_t length : inputs.lengths) mask[row++].slice(0, length).zero_();
  return mask;
}

class Bert final : public nn::Module, public BuiltIn, public SkipsPadding {
 public:
  static constexpr bool kStateless = true;

  explicit Bert(const Options& config)
      : nn::Module(ArchitectureName(config)),
        pooling_(SentencePooling::From(config)),
        head_(pooling_ ? Head::kNone : *HeadOf(name())),
        base_(name() == "BertModel" ? *this : AddGroup(*this, "bert", "BertModel")),
        encoder_(config, base_, fused) {
    computation = encoder_.Computation();
    if (pooling_) computation.merge(pooling_->Computation());
    if (head_ != Head::kNone) computation["architectures"] = name();
    padding.is_free = true;
    for (const char* name : {"input_ids", "attention_mask", "token_type_ids", "position_ids"})
      padding.inputs[name] = Pad();
    padding.outputs[head_ == Head::kTokens ? "logits" : "last_hidden_state"] = {1};
    const int64_t width = encoder_.width();
    if (head_ != Head::kTokens) {
      pooler_ = AddGroup(base_, "pooler", "BertPooler")
                    .register_module("dense", nn::Linear(width, width));
      pool_ = &fused.emplace_back(std::vector{pooler_}, Activation::kTanh);
      fused.back().stays_in_fp32 = true;
    }
    if (head_ != Head::kNone)
      classifier_ = register_module("classifier", nn::Linear(width, LabelCount(config)));
  }

  void Describe(Description& description) const {
    for (ValueSpec& input : description.inputs) {
      input.shape = Shape{-1, -1};
      input.example = TensorType{DType::kI64, {1, 2}};
    }
    description.outputs.clear();
    const auto output = [&](const char* name, Shape shape, bool optional = false) {
      description.outputs.push_back(
          {.name = name, .optional = optional, .dtype = DType::kF32, .shape = std::move(shape)});
    };
    if (head_ != Head::kNone) {
      const int64_t labels = classifier_->options.out_features();
      output("logits", head_ == Head::kTokens ? Shape{-1, -1, labels} : Shape{-1, labels});
      if (head_ == Head::kTokens) description.unused_tensors = {"*pooler.dense.*"};
      return;
    }
    output("last_hidden_state", {-1, -1, encoder_.width()});
    output("pooler_output", {-1, encoder_.width()}, /*optional=*/true);
    if (pooling_) output("sentence_embedding", {-1, pooling_->WidthFor(encoder_.width())});
    description.optional_tensors = {"*pooler.dense.*"};
    if (&base_ == this) return;
    description.unused_tensors = {"cls.*", "classifier.*"};
    if (!pooling_) {
      description.warnings.push_back(absl::StrCat("only the encoder of ", name(),
                                                  " is served, without its pre-training head"));
    }
  }

  Values forward(const at::Tensor& input_ids, const std::optional<at::Tensor>& attention_mask,
                 const std::optional<at::Tensor>& token_type_ids,
                 const std::optional<at::Tensor>& position_ids) {
    return Compute({input_ids, attention_mask, token_type_ids, position_ids});
  }

  Values ForwardPadded(const Values& inputs, RowLengths lengths) override {
    const auto given = [&](const char* name) {
      const NamedValue* input = internal::FindValue(inputs, name);
      return input != nullptr && input->tensor() != nullptr ? std::optional(*input->tensor())
                                                            : std::nullopt;
    };
    return Compute({given("input_ids").value(), given("attention_mask"), given("token_type_ids"),
                    given("position_ids"), lengths});
  }

 private:
  Values Compute(const BertEncoder::Inputs& inputs) {
    const at::Tensor hidden = encoder_.Encode(inputs);
    if (head_ == Head::kTokens) return {{"logits", classifier_(hidden)}};
    const auto pooled = [&] { return (*pool_)(hidden.select(1, 0)); };
    if (head_ == Head::kSequence) return {{"logits", classifier_(pooled())}};
    Values outputs = {{"last_hidden_state", hidden}};
    if (pool_->is_packed() || (pooler_->weight.numel() > 0 && pooler_->bias.numel() > 0))
      outputs.push_back({"pooler_output", pooled()});
    if (pooling_) outputs.push_back({"sentence_embedding", pooling_->Pool(hidden, MaskOf(inputs))});
    return outputs;
  }

  const std::optional<SentencePooling> pooling_;
  const Head head_;
  nn::Module& base_;
  BertEncoder encoder_;
  nn::Linear pooler_ = nullptr;
  const FusedLayer* pool_ = nullptr;
  nn::Linear classifier_ = nullptr;
};

}  // namespace

const Architecture* FindBert(std::string_view name) {
  if (!HeadOf(name)) return nullptr;
  static const absl::NoDestructor<Architecture> architecture(
      ArchitectureOf<Bert>("input_ids", "attention_mask", "token_type_ids", "position_ids"));
  return architecture.get();
}

}  // namespace torchd
