#include "core/processing/tasks/items.h"

#include <ATen/ops/tensor.h>

#include <ranges>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"

#include "core/base/text.h"
#include "core/processing/image/decode.h"
#include "core/tensor/convert.h"

namespace torchd {
namespace {

// A decoder's own buffers, the pixels, and a copy that is turned upright.
constexpr uint64_t kBytesPerPixel = 10;

const std::string& TextIn(const NamedValue* input) { return std::get<std::string>(input->value); }

// JSON cannot hold bytes, so a string may also be base64 or a data URL. `decoded` then owns the
// result.
std::string_view ImageFileIn(const NamedValue& input, std::string& decoded) {
  if (input.tensor() != nullptr) return BytesOf(*input.tensor());
  std::string_view text = TextIn(&input);
  if (LooksLikeImage(text)) return text;
  if (absl::StartsWithIgnoreCase(text, "http://") || absl::StartsWithIgnoreCase(text, "https://"))
    Reject("it is a URL, and torchd fetches none; send the file's bytes");
  if (text.starts_with("data:")) text.remove_prefix(text.find(',') + 1);
  if (absl::Base64Unescape(text, &decoded) && LooksLikeImage(decoded)) return decoded;
  Reject(
      "it is not the bytes of a JPEG, PNG or WebP file, nor their base64; a file's name will not "
      "do");
}

std::string PromptFor(const Feed& feed, const Arguments& arguments, bool uses_default) {
  const std::optional<std::string> name = arguments.Get<std::string>("prompt_name");
  if (!name) return uses_default ? feed.default_prompt : "";
  if (name->empty()) return "";
  if (const auto found = feed.prompts.find(*name); found != feed.prompts.end())
    return found->second;
  Reject("there is no prompt ", Quote(*name),
         "; the prompts are: ", QuoteList(NamesOf(std::views::keys(feed.prompts))));
}

}  // namespace

void Items::AddTextSpecs(Signature& signature) {
  signature.inputs.push_back(OptionSpec("truncate", ValueType::kBool));
  signature.inputs.push_back(OptionSpec("truncation_direction", ValueType::kString));
  signature.outputs.push_back(TensorSpecOf("tokens", DType::kI64, {-1}));
  signature.outputs.push_back(TensorSpecOf("truncated", DType::kBool, {-1}));
}

Items::Items(const Feed& feed, const Arguments& arguments, Habits habits)
    : feed_(feed),
      are_images_(!arguments.List("image").empty()),
      items_(arguments.List(are_images_ ? "image" : "text")),
      pairs_(arguments.List("text_pair")),
      query_(arguments.Get<std::string>("query")),
      max_item_tokens_(arguments.Count("max_tokens_per_text").value_or(INT64_MAX)) {
  if (items_.empty()) Reject("input 'text' or 'image' is missing");
  if (are_images_ && !arguments.List("text").empty())
    Reject("a request takes texts or images, and not both");
  if (are_images_) return;
  if (!pairs_.empty() && pairs_.size() != items_.size())
    Reject("there are ", items_.size(), " texts, but ", pairs_.size(), " in 'text_pair'");
  if (!pairs_.empty() && !habits.keeps_long_texts) feed.CheckTakesPairs();
  prompt_ = PromptFor(feed, arguments, habits.uses_default_prompt);
  framing_ = feed.text->framing;
  framing_.adds_special_tokens = arguments.Get<bool>("add_special_tokens").value_or(true);
  if (const auto side = arguments.Choice("truncation_direction", {"right", "left"}))
    framing_.cuts_start = side == 1;
  const std::optional<bool> truncate = arguments.Get<bool>("truncate");
  if (habits.keeps_long_texts && truncate != true) framing_.max_tokens = SIZE_MAX;
  refuses_long_texts_ = truncate == false;
  encodings_.resize(items_.size());
}

std::string Items::NameOf(size_t index) const { return "input " + Quote(items_[index]->name); }

std::string Items::TextOf(size_t index, int which) const {
  if (which == 0) return prompt_ + (query_ ? *query_ : TextIn(items_[index]));
  return TextIn((query_ ? items_ : pairs_)[index]);
}

std::span<const Token> Items::QueryTokens() {
  const absl::MutexLock lock(mutex_);
  if (!query_tokens_) query_tokens_ = feed_.text->tokenizer->Cut(TextOf(0));
  return *query_tokens_;
}

void Items::Encode(size_t index) {
  const Tokenizer& tokenizer = *feed_.text->tokenizer;
  std::vector<Token> own = tokenizer.Cut(TextOf(index, query_ ? 1 : 0));
  const size_t over = own.size() - std::min(own.size(), max_item_tokens_);
  own.resize(own.size() - over);
  std::vector<Token> second;
  std::vector<std::span<const Token>> texts = {own};
  if (query_) texts.insert(texts.begin(), QueryTokens());
  if (!pairs_.empty()) texts.emplace_back(second = tokenizer.Cut(TextOf(index, 1)));
  Encoding& encoding = encodings_[index] = tokenizer.Frame(texts, framing_);
  if (refuses_long_texts_ && encoding.cut_tokens > 0) {
    Reject("it has ", encoding.tokens.size() + encoding.cut_tokens, " tokens",
           texts.size() > 1 ? " as a pair" : "", ", and the model takes ", framing_.max_tokens,
           "; shorten it, or let `truncate` be true");
  }
  encoding.cut_tokens += over;
}

size_t Items::PromptTokens() {
  if (prompt_.empty()) return 0;
  const absl::MutexLock lock(mutex_);
  if (!prompt_tokens_) {
    const Tokenizer& tokenizer = *feed_.text->tokenizer;
    const std::vector<Token> own = tokenizer.Cut(prompt_);
    const std::vector<Token> all = tokenizer.Frame(std::array{std::span(own)}, framing_).tokens;
    const bool is_closed = !all.empty() && feed_.text->special.contains(all.back().id);
    prompt_tokens_ = all.size() - (is_closed ? 1 : 0);
  }
  return *prompt_tokens_;
}

absl::StatusOr<Values> Items::ModuleInputs(size_t index, MemoryBudget& budget) {
  if (!are_images_) return feed_.ForText(encodings_[index], PromptTokens());
  struct NoRoom : std::exception {};
  absl::StatusOr<MemoryBudget::Reservation> room;
  const auto admit = [&](int64_t pixels) {
    room = budget.TryReserve(kBytesPerPixel * pixels);
    if (!room.ok()) throw NoRoom();
  };
  try {
    std::string decoded;
    const at::Tensor pixels = DecodeImage(ImageFileIn(*items_[index], decoded), admit);
    return feed_.ForImage(feed_.image->Apply(pixels));
  } catch (const NoRoom&) {
    return room.status();
  }
}

void Items::AddCounts(Values& outputs) const {
  if (are_images_) return;
  std::vector<int64_t> kept;
  std::vector<int64_t> cut;
  for (const Encoding& encoding : encodings_) {
    kept.push_back(std::ssize(encoding.tokens));
    cut.push_back(static_cast<int64_t>(encoding.cut_tokens));
  }
  outputs.push_back({"tokens", at::tensor(kept)});
  outputs.push_back({"truncated", at::tensor(cut).gt(0)});
}

std::vector<uint32_t> ByteOffsetsIn(std::string_view text) {
  std::vector<uint32_t> offsets;
  for (uint32_t i = 0; i <= text.size(); ++i) {
    if (i == text.size() || (static_cast<uint8_t>(text[i]) & 0xC0U) != 0x80) offsets.push_back(i);
  }
  return offsets;
}

}  // namespace torchd
