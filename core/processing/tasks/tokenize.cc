// The tokens of all of a request's texts, one text after another.
#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/processing/tasks/items.h"
#include "core/processing/tasks/tasks.h"

namespace torchd {
namespace {

constexpr size_t kMaxTokensInReply = size_t{1} << 20U;

class TokenizeAnswers final : public Answers {
 public:
  TokenizeAnswers(const Task& task, const Arguments& arguments, const Items& items)
      : tokenizer_(*task.feed->text->tokenizer),
        items_(items),
        counts_bytes_(arguments.Choice("offsets", {"characters", "bytes"}) == 1) {}

  void Take(size_t index, const at::Tensor& /*row*/) override {
    count_ += items_.encoding(index).tokens.size();
    if (count_ > kMaxTokensInReply)
      Reject("a reply has at most ", kMaxTokensInReply, " tokens; send less text");
  }

  Values Finish(const std::function<bool(const std::string&)>& is_wanted) override {
    const at::Tensor table = at::empty({5, static_cast<int64_t>(count_)}, at::kLong);
    auto columns = table.accessor<int64_t, 2>();
    const bool spells = is_wanted("token");
    Values spellings;
    int64_t next = 0;
    for (size_t i = 0; i < items_.size(); ++i) {
      std::array<std::vector<uint32_t>, 2> bytes;
      for (const Token& token : items_.encoding(i).tokens) {
        const auto place = [&](uint32_t at) {
          if (!counts_bytes_ || token.text < 0) return at;
          std::vector<uint32_t>& offsets = bytes[token.text];
          if (offsets.empty()) offsets = ByteOffsetsIn(items_.TextOf(i, token.text));
          return offsets[std::min<size_t>(at, offsets.size() - 1)];
        };
        columns[0][next] = token.id;
        columns[1][next] = token.type;
        columns[2][next] = place(token.start);
        columns[3][next] = place(token.end);
        columns[4][next] = token.text;
        if (spells)
          spellings.push_back({ByIndex("token", next), std::string(tokenizer_.TextOf(token.id))});
        ++next;
      }
    }
    Values outputs = {{"ids", table[0]},
                      {"type_ids", table[1]},
                      {"start", table[2]},
                      {"end", table[3]},
                      {"special", table[4].lt(0)}};
    std::ranges::move(spellings, std::back_inserter(outputs));
    return outputs;
  }

 private:
  const Tokenizer& tokenizer_;
  const Items& items_;
  const bool counts_bytes_;
  std::atomic<size_t> count_ = 0;
};

}  // namespace

Task TokenizeTask(std::shared_ptr<const Feed> feed) {
  Signature signature{.method = "tokenize",
                      .inputs = {ListSpec("text"), ListSpec("text_pair", /*optional=*/true),
                                 OptionSpec("add_special_tokens", ValueType::kBool),
                                 OptionSpec("offsets", ValueType::kString),
                                 OptionSpec("prompt_name", ValueType::kString)}};
  for (const char* name : {"ids", "type_ids", "start", "end"})
    signature.outputs.push_back(TensorSpecOf(name, DType::kI64, {-1}));
  signature.outputs.push_back(TensorSpecOf("special", DType::kBool, {-1}));
  signature.outputs.push_back(ListSpec("token"));
  Items::AddTextSpecs(signature);
  return {.signature = std::move(signature),
          .feed = std::move(feed),
          .start = [](const Task& task, const Arguments& arguments, Items& items) {
            return std::make_unique<TokenizeAnswers>(task, arguments, items);
          }};
}

}  // namespace torchd
