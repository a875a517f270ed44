#include "core/processing/processing.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"

#include "core/base/text.h"
#include "core/format/assets.h"
#include "core/processing/feed.h"
#include "core/processing/tasks/tasks.h"
#include "core/tensor/errors.h"

namespace torchd {
namespace {

// What the module answered for one made-up input.
class TriedOutputs {
 public:
  TriedOutputs() = default;
  TriedOutputs(Values outputs, bool needs_names)
      : outputs_(std::move(outputs)), needs_names_(needs_names) {}

  // The first of `names` that has one of the two ranks; no output if there is none. A rank of 4 is
  // for pooled feature maps.
  Reading Find(std::initializer_list<const char*> names, int64_t rank, int64_t or_rank = -1) const {
    for (const char* name : names) {
      const auto found = std::ranges::find(outputs_, name, &NamedValue::name);
      const at::Tensor* tensor = found != outputs_.end() ? found->tensor() : nullptr;
      if (tensor == nullptr || (tensor->dim() != rank && tensor->dim() != or_rank) ||
          tensor->size(0) != 1 || tensor->numel() == 0)
        continue;
      return {name, rank == 3 ? tensor->size(2) : tensor->numel()};
    }
    return {};
  }

  // A traced module's outputs often have no names.
  Reading FindUnnamed(int64_t rank) const {
    return needs_names_ ? Reading() : Find({"output", "output.0"}, rank);
  }

  bool empty() const { return outputs_.empty(); }
  std::string Names() const { return QuoteList(NamesOf(outputs_, &NamedValue::name)); }

 private:
  Values outputs_;
  bool needs_names_ = false;
};

bool IsFound(const Reading& reading) { return !reading.output.empty(); }

void ReadPrompts(const Assets& assets, Feed& feed) {
  constexpr const char* kFile = "config_sentence_transformers.json";
  const nlohmann::json settings = assets.Json(kFile);
  Within(kFile, [&] {
    const nlohmann::json& prompts = JsonAt(settings, "prompts");
    for (const auto& [name, text] : prompts.items())
      feed.prompts[name] = JsonOr<std::string>(prompts, name, "");
    const auto name = JsonOr<std::string>(settings, "default_prompt_name", "");
    if (!name.empty() && !feed.prompts.contains(name)) Reject("there is no prompt ", Quote(name));
    if (!name.empty()) feed.default_prompt = feed.prompts[name];
  });
}

// Refuses sentence-transformers' settings that would give the module other tokens.
void CheckTextSettings(const Assets& assets) {
  const nlohmann::json encoder = assets.EncoderSettings();
  for (const char* key : {"processing_kwargs", "query_length", "document_length", "query_expansion",
                          "tokenizer_name_or_path"}) {
    if (!JsonAt(encoder, key).empty()) Reject("torchd has no ", key, " of sentence-transformers");
  }
  if (JsonAt(encoder, "modality_config").contains("message"))
    Reject("sentence-transformers would put each text in a chat template, which torchd cannot do");
}

bool IsSiglip(const Assets& assets) {
  return JsonOr<std::string>(assets.Json("config.json"), "model_type", "").starts_with("siglip");
}

// SigLIP was trained on padded texts, and its vector is that of the last position.
void ReadSiglipPadding(const Assets& assets, Feed& feed) {
  const nlohmann::json settings = assets.Json("tokenizer_config.json");
  const bool is_gemma = JsonOr<std::string>(settings, "tokenizer_class", "").starts_with("Gemma");
  if (JsonOr<std::string>(settings, "padding_side", is_gemma ? "left" : "right") != "right")
    Reject("tokenizer_config.json: torchd cannot pad SigLIP's texts on the left");
  const nlohmann::json& inputs = JsonAt(settings, "model_input_names");
  feed.reads_padding =
      !inputs.is_null() && std::ranges::count(inputs, nlohmann::json("attention_mask")) == 0;
}

// sentence-transformers applies a tokenizer's template to a folder that it did not save itself.
void CheckNoChatTemplate(const Assets& assets) {
  if (assets.Find("modules.json") != nullptr) return;
  if (assets.Find("chat_template.jinja") != nullptr ||
      !JsonAt(assets.Json("tokenizer_config.json"), "chat_template").is_null()) {
    Reject(
        "sentence-transformers would put each text in the tokenizer's chat template, which torchd "
        "cannot do; "
        "if the model was trained on plain text, remove the template");
  }
}

class TaskFinder {
 public:
  TaskFinder(const Assets& assets, std::shared_ptr<Feed> feed, const Processing::RunModule& run)
      : assets_(assets), feed_(std::move(feed)), run_(run) {}

  absl::StatusOr<Processing> Find(Memo& memo) {
    ReadText(memo);
    ReadImages();
    if (feed_->text) {
      text_ = Try([&] {
        const std::vector<Token> tokens = feed_->text->tokenizer->Cut("a made-up text");
        return feed_->ForText(
            feed_->text->tokenizer->Frame(std::array{std::span(tokens)}, feed_->text->framing));
      });
    }
    if (feed_->image) image_ = Try([&] { return feed_->ForImage(feed_->BlankImage()); });
    ABSL_RETURN_IF_ERROR(failure_);
    if (!text_.empty() || !image_.empty()) Attempt([&] { AddModelTasks(); });
    if (feed_->text) result_.tasks.push_back(TokenizeTask(feed_));
    return std::move(result_);
  }

 private:
  void Attempt(const std::function<void()>& step) {
    const absl::Status done = CatchErrors([&] {
      step();
      return absl::OkStatus();
    });
    if (absl::IsResourceExhausted(done)) failure_ = done;
    if (!done.ok()) result_.problems.emplace_back(done.message());
  }

  void ReadText(Memo& memo) {
    const bool has_files = FolderTokenizer::IsIn(assets_);
    if (has_files && feed_->Takes("input_ids")) {
      Attempt([&] {
        CheckTextSettings(assets_);
        ReadPrompts(assets_, *feed_);
        const nlohmann::json config = assets_.Json("config.json");
        const bool is_siglip = IsSiglip(assets_);
        if (is_siglip) ReadSiglipPadding(assets_, *feed_);
        size_t& most = feed_->text.emplace(assets_, memo).framing.max_tokens;
        if (feed_->fixed_length > 0) most = std::min<size_t>(most, feed_->fixed_length);
        if (is_siglip && most != SIZE_MAX) feed_->fixed_length = static_cast<int64_t>(most);
        feed_->has_token_types = config.empty() || JsonOr(config, "type_vocab_size", 0) > 1;
      });
    } else if (has_files) {
      result_.limits.emplace_back(
          "the module has no input 'input_ids'; `rename` in the config can give one that name");
    } else if (feed_->Takes("input_ids")) {
      result_.limits.emplace_back("it has no tokenizer.json or vocab.txt");
    }
  }

  void ReadImages() {
    if (feed_->image_input.empty()) return;
    if (ImageRecipe::IsIn(assets_))
      return Attempt([&] { feed_->image = ImageRecipe::From(assets_); });
    result_.limits.emplace_back("it has no preprocessor_config.json");
  }

  TriedOutputs Try(const std::function<Values()>& make_inputs) {
    absl::StatusOr<Values> outputs = CatchErrors([&] { return run_(make_inputs()); });
    // Only a name can say whether an output is the text's, the image's, or their similarity.
    if (outputs.ok()) return {*std::move(outputs), /*needs_names=*/feed_->text && feed_->image};
    if (absl::IsResourceExhausted(outputs.status()) || absl::IsDeadlineExceeded(outputs.status()))
      failure_ = outputs.status();
    result_.limits.push_back(absl::StrCat("the module does not take what its assets make: ",
                                          outputs.status().message()));
    return {};
  }

  // An output without a name is recognised by what config.json says that the model is.
  void AddModelTasks() {
    const nlohmann::json config = assets_.Json("config.json");
    const auto classes = JsonOr<std::vector<std::string>>(config, "architectures", {});
    const std::string type = classes.empty() ? "" : classes[0];
    const bool has_classes = absl::StrContains(type, "Classification");
    const bool is_headless = type.ends_with("Model") || JsonAt(config, "num_classes") == 0 ||
                             (!has_classes && assets_.Find("modules.json") != nullptr);
    const bool classifies = type.empty() || has_classes;
    const auto logits = [&](const TriedOutputs& outputs, int64_t rank) {
      const Reading named = outputs.Find({"logits"}, rank);
      return !classifies                     ? Reading()
             : IsFound(named) || is_headless ? named
                                             : outputs.FindUnnamed(rank);
    };
    std::vector<Task>& tasks = result_.tasks;
    const Reading text_scores = logits(text_, 2);
    if (text_scores.width == 1) {
      Attempt([&] {
        CheckNoChatTemplate(assets_);
        feed_->CheckTakesPairs();
        tasks.push_back(RerankTask(feed_, assets_, text_scores));
      });
    }
    if (const Reading image_scores = logits(image_, 2);
        IsFound(text_scores) != IsFound(image_scores))
      tasks.push_back(ClassifyTask(feed_, assets_, text_scores, image_scores));
    if (const Reading by_token = logits(text_, 3);
        IsFound(by_token) && (!type.empty() || assets_.Find(kLabelsFile) != nullptr))
      tasks.push_back(TagTask(feed_, assets_, by_token));
    AddEmbed(is_headless);
    if (!tasks.empty()) return;
    result_.limits.push_back(absl::StrCat("none of the module's outputs (",
                                          (text_.empty() ? image_ : text_).Names(),
                                          ") is known as an embedding or a classifier's logits; "
                                          "`rename` in the config can give one its usual name"));
  }

  void AddEmbed(bool is_headless) {
    Reading image = image_.Find({"image_embeds", "pooler_output"}, 2, 4);
    if (!IsFound(image) && is_headless) image = image_.FindUnnamed(2);
    Reading text = text_.Find({"sentence_embedding", "text_embeds"}, 2);
    if (!IsFound(text) && IsSiglip(assets_)) text = text_.Find({"pooler_output"}, 2);
    if (!IsFound(text) && is_headless) text = text_.FindUnnamed(2);
    const bool pools_wrongly =
        IsFound(text) && ExcludesPrompt(assets_) && !feed_->Takes("pooling_mask");
    const bool pools = !IsFound(text) || pools_wrongly;
    if (pools) text = text_.Find({"last_hidden_state"}, 3);
    if (!IsFound(text) && is_headless) text = text_.FindUnnamed(3);
    if (pools_wrongly && !IsFound(text))
      Reject("its module cannot leave a prompt out of its pooling");
    if (IsFound(text)) CheckNoChatTemplate(assets_);
    if (IsFound(text) || IsFound(image))
      result_.tasks.push_back(EmbedTask(feed_, assets_, text, image, pools && IsFound(text)));
  }

  const Assets& assets_;
  const std::shared_ptr<Feed> feed_;
  const Processing::RunModule& run_;
  TriedOutputs text_;
  TriedOutputs image_;
  Processing result_;
  absl::Status failure_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Processing>> Processing::Create(
    std::map<std::string, std::string> assets, const Signature& module, const Padding& padding,
    Memo& memo, const RunModule& run) {
  const Assets files(std::move(assets));
  ABSL_ASSIGN_OR_RETURN(
      Processing found,
      TaskFinder(files, std::make_shared<Feed>(module, padding.is_free), run).Find(memo));
  return std::make_shared<const Processing>(std::move(found));
}

bool Processing::IsNameOfTask(std::string_view method) {
  return std::ranges::count(std::array{"embed", "rerank", "classify", "tag", "tokenize"}, method) >
         0;
}

std::string Processing::WhyMissing() const {
  if (!problems.empty() || !limits.empty())
    return absl::StrJoin(problems.empty() ? limits : problems, "; and ");
  return tasks.empty() ? "it has no tokenizer or image preprocessing"
                       : "its module's outputs are for another task";
}

}  // namespace torchd
