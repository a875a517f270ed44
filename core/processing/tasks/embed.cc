// A vector for each text or image, as SentenceTransformer.encode() gives it.
#include <ATen/ATen.h>

#include <optional>
#include <utility>

#include "core/models/folder_description.h"
#include "core/models/sentence_steps.h"
#include "core/processing/tasks/items.h"
#include "core/processing/tasks/tasks.h"

namespace torchd {
namespace {

// The folder's steps, or those that sentence-transformers gives a folder without any.
SentenceSteps StepsIn(const Assets& assets) {
  const absl::StatusOr<std::string> description = DescriptionOf(assets.files());
  if (!description.ok()) Reject(description.status().message());
  if (const absl::StatusOr<Options> own = Options::Parse(*description); own.ok()) {
    if (std::optional<SentenceSteps> steps = SentenceSteps::From(*own)) return *std::move(steps);
  }
  const nlohmann::json config = assets.Json("config.json");
  const bool is_causal = JsonAt(config, "architectures").dump().ends_with("ForCausalLM\"]") &&
                         JsonOr(config, "is_causal", true);
  const nlohmann::json pooling = {{"type", "sentence_transformers.Pooling"},
                                  {"config", {{"pooling_mode", is_causal ? "lasttoken" : "mean"}}}};
  const nlohmann::json usual = {{kSentenceModulesKey, nlohmann::json::array({pooling})}};
  return *SentenceSteps::From(*Options::Parse(usual.dump()));
}

// Whether the folder's last step is Normalize.
bool EndsByNormalizing(const Assets& assets) {
  const nlohmann::json steps = assets.Json("modules.json");
  return !steps.empty() && JsonOr<std::string>(steps.back(), "type", "").ends_with(".Normalize");
}

at::Tensor Normalized(const at::Tensor& vectors) {
  return vectors / vectors.norm(2, {-1}, /*keepdim=*/true).clamp_min(1e-12);
}

// What turns the module's output for one input into the model's vector.
struct Finishing {
  std::optional<SentenceSteps> steps;  // none if the module pools
  bool normalizes = false;
  int64_t width = 0;
};

class EmbedAnswers final : public Answers {
 public:
  EmbedAnswers(const Arguments& arguments, Items& items, const Finishing& finishing)
      : items_(items),
        steps_(items.are_images() || !finishing.steps ? nullptr : &*finishing.steps),
        normalizes_whole_(finishing.normalizes),
        width_(arguments.Count("dimensions").value_or(finishing.width)),
        normalizes_(
            arguments.Get<bool>("normalize").value_or(arguments.Count("dimensions").has_value())),
        rows_(items.size()) {
    if (width_ > finishing.width)
      Reject("input 'dimensions' is ", width_, ", and the model has ", finishing.width);
  }

  void Take(size_t index, const at::Tensor& row) override {
    rows_[index] = steps_ != nullptr ? Pooled(index, row) : row.flatten();
  }

  Values Finish(const std::function<bool(const std::string&)>& /*is_wanted*/) override {
    at::Tensor all = at::stack(rows_);
    all = (normalizes_whole_ ? Normalized(all) : all).narrow(1, 0, width_).contiguous();
    return {{"embedding", normalizes_ ? Normalized(all) : all}};
  }

 private:
  at::Tensor Pooled(size_t index, const at::Tensor& row) const {
    const int64_t length = std::ssize(items_.encoding(index).tokens);
    const auto skipped =
        static_cast<int64_t>(steps_->includes_prompt() ? 0 : items_.PromptTokens());
    const at::Tensor place = at::arange(length).unsqueeze(0);
    return steps_->Run(row.narrow(0, 0, length).unsqueeze(0), place.ge(0), place.ge(skipped))[0];
  }

  Items& items_;
  const SentenceSteps* const steps_;
  const bool normalizes_whole_;  // before a vector is cut to `width_`
  const int64_t width_;
  const bool normalizes_;
  std::vector<at::Tensor> rows_;
};

}  // namespace

bool ExcludesPrompt(const Assets& assets) {
  return std::ranges::any_of(assets.files(), [&](const auto& file) {
    return file.first.ends_with("/config.json") && !file.second.empty() &&
           !JsonOr(assets.Json(file.first), "include_prompt", true);
  });
}

Task EmbedTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text,
               const Reading& image, bool pools) {
  std::optional<SentenceSteps> steps;
  int64_t width = text.output.empty() ? image.width : text.width;
  if (pools) {
    steps = StepsIn(assets);
    if (steps->has_weights()) Reject("its Dense steps have to be part of the module");
    const at::Tensor mask = at::ones({1, 1}, at::kBool);
    width = steps->Run(at::ones({1, 1, width}), mask, mask).size(1);
  }
  const bool takes_both = !text.output.empty() && !image.output.empty();
  if (takes_both && width != image.width) Reject("its texts and images have vectors of two sizes");
  // A module that pools may have left out the folder's Normalize step and its truncate_dim.
  // Normalising twice does no harm, unless the vector was cut in between.
  const int64_t kept =
      JsonOr(assets.Json("config_sentence_transformers.json"), "truncate_dim", INT64_MAX);
  if (kept < 1) Reject("config_sentence_transformers.json: truncate_dim must be at least 1");
  const bool normalizes = !pools && width != kept && EndsByNormalizing(assets);
  width = std::min(width, kept);
  Signature signature{.method = "embed",
                      .outputs = {TensorSpecOf("embedding", DType::kF32, {-1, width})}};
  if (!text.output.empty()) signature.inputs.push_back(ListSpec("text", takes_both));
  if (!image.output.empty()) signature.inputs.push_back(ListSpec("image", takes_both));
  signature.inputs.push_back(OptionSpec("normalize", ValueType::kBool));
  signature.inputs.push_back(OptionSpec("dimensions", ValueType::kInt));
  if (!text.output.empty()) {
    signature.inputs.push_back(OptionSpec("prompt_name", ValueType::kString));
    Items::AddTextSpecs(signature);
  }
  return {.signature = std::move(signature),
          .feed = std::move(feed),
          .text_output = text.output,
          .image_output = image.output,
          .uses_default_prompt = true,
          .start = [finishing = Finishing{steps, normalizes, width}](
                       const Task&, const Arguments& arguments, Items& items) {
            return std::make_unique<EmbedAnswers>(arguments, items, finishing);
          }};
}

}  // namespace torchd
