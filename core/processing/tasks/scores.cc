// classify, as transformers' pipelines do it, and rerank, as CrossEncoder.predict() does.
#include <ATen/ATen.h>

#include <algorithm>
#include <utility>

#include "core/base/text.h"
#include "core/processing/tasks/items.h"
#include "core/processing/tasks/tasks.h"

namespace torchd {
namespace {

// Each label in a reply is a value of its own.
constexpr int64_t kMaxLabelsInReply = 100'000;

enum class Squashing : uint8_t { kNone, kSigmoid, kSoftmax };

class Scores : public Answers {
 public:
  Scores(const Arguments& arguments, const Items& items, Squashing usual)
      : squashing_(
            static_cast<Squashing>(arguments.Choice("activation", {"none", "sigmoid", "softmax"})
                                       .value_or(static_cast<size_t>(usual)))),
        rows_(items.size()) {}

  void Take(size_t index, const at::Tensor& row) override { rows_[index] = row; }

 protected:
  at::Tensor All() const {
    const at::Tensor logits = at::stack(rows_);
    if (squashing_ == Squashing::kSoftmax) return logits.softmax(1);
    return squashing_ == Squashing::kSigmoid ? logits.sigmoid() : logits;
  }

 private:
  const Squashing squashing_;
  std::vector<at::Tensor> rows_;
};

class RerankAnswers final : public Scores {
 public:
  using Scores::Scores;

  Values Finish(const std::function<bool(const std::string&)>& /*is_wanted*/) override {
    return {{"score", All().flatten()}};
  }
};

class ClassifyAnswers final : public Scores {
 public:
  ClassifyAnswers(const Task& task, const Arguments& arguments, const Items& items, Squashing usual)
      : Scores(arguments, items, usual), labels_(task.labels), top_(arguments.Count("top_k")) {
    if (top_) top_ = std::min(*top_, std::ssize(labels_));
    if (top_.value_or(1) * std::ssize(items) > kMaxLabelsInReply) {
      Reject("a reply has at most ", kMaxLabelsInReply,
             " labels; send fewer inputs, or ask for fewer", " with 'top_k'");
    }
  }

  Values Finish(const std::function<bool(const std::string&)>& is_wanted) override {
    const at::Tensor scores = All();
    const at::Tensor best = scores.argsort(/*stable=*/true, 1, /*descending=*/true)
                                .narrow(1, 0, top_.value_or(1))
                                .contiguous();
    const at::Tensor best_scores = scores.gather(1, best);
    Values outputs = {{"scores", scores}};
    for (int64_t i = 0; i < best.numel() && is_wanted("label"); ++i)
      outputs.push_back({ByIndex("label", i), labels_.at(best.const_data_ptr<int64_t>()[i])});
    outputs.push_back({"score", top_ ? best_scores : best_scores.flatten()});
    return outputs;
  }

 private:
  const std::vector<std::string>& labels_;
  std::optional<int64_t> top_;
};

Squashing SquashingOfReranker(const Assets& assets) {
  const nlohmann::json config = assets.Json("config.json");
  const std::string name = JsonOr(
      assets.Json("config_sentence_transformers.json"), "activation_fn",
      JsonOr(JsonAt(config, "sentence_transformers"), "activation_fn",
             JsonOr<std::string>(config, "sbert_ce_default_activation_function", "torch.Sigmoid")));
  if (name.starts_with("torch.") && name.ends_with(".Sigmoid")) return Squashing::kSigmoid;
  if (name.starts_with("torch.") && name.ends_with(".Identity")) return Squashing::kNone;
  Reject("torchd has no activation_fn ", Quote(name));
}

}  // namespace

Task ClassifyTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text,
                  const Reading& image) {
  const bool takes_text = !text.output.empty();
  const int64_t classes = takes_text ? text.width : image.width;
  const auto problem = JsonOr<std::string>(assets.Json("config.json"), "problem_type", "");
  const Squashing usual = problem == "regression" ? Squashing::kNone
                          : problem == "multi_label_classification" || classes == 1
                              ? Squashing::kSigmoid
                              : Squashing::kSoftmax;
  Signature signature{
      .method = "classify",
      .inputs = {ListSpec(takes_text ? "text" : "image"), OptionSpec("top_k", ValueType::kInt),
                 OptionSpec("activation", ValueType::kString)},
      .outputs = {TensorSpecOf("scores", DType::kF32, {-1, classes}),
                  ListSpec("label"),
                  {.name = "score", .dtype = DType::kF32}}};
  if (takes_text) {
    signature.inputs.insert(signature.inputs.begin() + 1, ListSpec("text_pair", /*optional=*/true));
    Items::AddTextSpecs(signature);
  }
  return {.signature = std::move(signature),
          .feed = std::move(feed),
          .text_output = text.output,
          .image_output = takes_text ? "" : image.output,
          .labels = LabelsIn(assets, classes),
          .start = [usual](const Task& task, const Arguments& arguments, Items& items) {
            return std::make_unique<ClassifyAnswers>(task, arguments, items, usual);
          }};
}

Task RerankTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text) {
  Signature signature{.method = "rerank",
                      .inputs = {{.name = "query", .type = ValueType::kString},
                                 ListSpec("text"),
                                 OptionSpec("activation", ValueType::kString),
                                 OptionSpec("prompt_name", ValueType::kString),
                                 OptionSpec("max_tokens_per_text", ValueType::kInt)},
                      .outputs = {TensorSpecOf("score", DType::kF32, {-1})}};
  Items::AddTextSpecs(signature);
  return {.signature = std::move(signature),
          .feed = std::move(feed),
          .text_output = text.output,
          .uses_default_prompt = true,
          .start = [usual = SquashingOfReranker(assets)](const Task&, const Arguments& arguments,
                                                         Items& items) {
            return std::make_unique<RerankAnswers>(arguments, items, usual);
          }};
}

}  // namespace torchd
