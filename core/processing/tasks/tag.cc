// The spans that a token classifier finds, as transformers' pipeline groups them.
#include <ATen/ATen.h>

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/match.h"

#include "core/processing/tasks/items.h"
#include "core/processing/tasks/tasks.h"
#include "core/processing/tokenizer/unicode.h"

namespace torchd {
namespace {

// The pipeline's aggregation_strategy. The last three give all the tokens of a word one label.
enum class Aggregation : uint8_t { kNone, kSimple, kFirst, kMax, kAverage };

struct TaggedSpan {
  int64_t start = 0;
  int64_t end = 0;
  std::string label;
  float score = 0;
  std::string text;
};

// A token, or a word of several, with each class's probability.
struct TagUnit {
  int64_t start;
  int64_t end;
  std::vector<float> scores;
  int tokens = 1;
};

void JoinToken(Aggregation aggregation, const TagUnit& token, TagUnit& word) {
  word.end = token.end;
  if (aggregation == Aggregation::kMax &&
      std::ranges::max(token.scores) > std::ranges::max(word.scores))
    word.scores = token.scores;
  if (aggregation != Aggregation::kAverage) return;
  const auto count = static_cast<float>(++word.tokens);
  for (size_t i = 0; i < word.scores.size(); ++i)
    word.scores[i] += (token.scores[i] - word.scores[i]) / count;
}

std::string_view WithoutBeginOrInside(std::string_view label) {
  return label.starts_with("B-") || label.starts_with("I-") ? label.substr(2) : label;
}

// Joins neighbours of one type, unless the second has "B-" to say that it begins a span.
std::vector<TaggedSpan> Grouped(std::span<const TaggedSpan> spans) {
  std::vector<TaggedSpan> groups;
  for (size_t first = 0, end = 1; end <= spans.size(); ++end) {
    if (end < spans.size() && !spans[end].label.starts_with("B-") &&
        WithoutBeginOrInside(spans[end].label) == WithoutBeginOrInside(spans[end - 1].label))
      continue;
    const std::string& label = spans[first].label;
    double total = 0;
    for (const TaggedSpan& span : spans.subspan(first, end - first)) total += span.score;
    groups.push_back({spans[first].start, spans[end - 1].end, label.substr(label.find('-') + 1),
                      static_cast<float>(total / static_cast<double>(end - first))});
    first = end;
  }
  return groups;
}

class TagAnswers final : public Answers {
 public:
  TagAnswers(const Task& task, const Arguments& arguments, const Items& items)
      : task_(task),
        items_(items),
        aggregation_(static_cast<Aggregation>(
            arguments.Choice("aggregation", {"none", "simple", "first", "max", "average"})
                .value_or(1))),
        spans_(items.size()) {}

  void Take(size_t index, const at::Tensor& row) override {
    const std::string text = items_.TextOf(index);
    const std::vector<uint32_t> bytes = ByteOffsetsIn(text);
    const auto slice = [&](int64_t start, int64_t end) {
      const auto place = [&](int64_t at) { return bytes[std::min(at, std::ssize(bytes) - 1)]; };
      return text.substr(place(start), place(std::max(start, end)) - place(start));
    };
    std::vector<TaggedSpan>& spans = spans_[index];
    for (const TagUnit& unit :
         UnitsOf(items_.encoding(index), row.softmax(1).contiguous(), slice)) {
      const auto best = std::ranges::max_element(unit.scores);
      spans.push_back({unit.start, unit.end, task_.labels.at(best - unit.scores.begin()), *best});
    }
    if (aggregation_ != Aggregation::kNone) spans = Grouped(spans);
    std::erase_if(spans, [](const TaggedSpan& span) { return span.label == "O"; });
    for (TaggedSpan& span : spans) span.text = slice(span.start, span.end);
  }

  Values Finish(const std::function<bool(const std::string&)>& /*is_wanted*/) override {
    std::vector<float> scores;
    std::vector<int64_t> rows;
    std::vector<int64_t> starts;
    std::vector<int64_t> ends;
    Values labels;
    Values words;
    for (int64_t row = 0; row < std::ssize(spans_); ++row) {
      for (TaggedSpan& span : spans_[row]) {
        labels.push_back({ByIndex("label", rows.size()), std::move(span.label)});
        words.push_back({ByIndex("word", rows.size()), std::move(span.text)});
        scores.push_back(span.score);
        rows.push_back(row);
        starts.push_back(span.start);
        ends.push_back(span.end);
      }
    }
    Values outputs = {{"score", at::tensor(scores)},
                      {"row", at::tensor(rows)},
                      {"start", at::tensor(starts)},
                      {"end", at::tensor(ends)}};
    for (Values* list : {&labels, &words}) std::ranges::move(*list, std::back_inserter(outputs));
    return outputs;
  }

 private:
  std::vector<TagUnit> UnitsOf(const Encoding& encoding, const at::Tensor& scores,
                               const auto& slice) const {
    const FolderTokenizer& folder = *task_.feed->text;
    const auto continues_word = [&](const Token& token) {
      if (token.id == folder.unknown) return false;
      if (!folder.marks_subwords)
        return token.start > 0 && !absl::StrContains(slice(token.start - 1, token.start + 1), ' ');
      return tokenizer::FromUtf8(folder.tokenizer->TextOf(token.id)).size() !=
             token.end - token.start;
    };
    if (scores.size(0) < std::ssize(encoding.tokens)) Reject("the module left out some tokens");
    std::vector<TagUnit> units;
    const float* own = scores.const_data_ptr<float>();
    for (const Token& token : encoding.tokens) {
      TagUnit unit{token.start, token.end, {own, own + scores.size(1)}};
      own += scores.size(1);
      if (token.text < 0) continue;
      if (aggregation_ >= Aggregation::kFirst && !units.empty() && continues_word(token)) {
        JoinToken(aggregation_, unit, units.back());
      } else {
        units.push_back(std::move(unit));
      }
    }
    return units;
  }

  const Task& task_;
  const Items& items_;
  const Aggregation aggregation_;
  std::vector<std::vector<TaggedSpan>> spans_;
};

}  // namespace

Task TagTask(std::shared_ptr<const Feed> feed, const Assets& assets, const Reading& text) {
  Signature signature{.method = "tag",
                      .inputs = {ListSpec("text"), OptionSpec("aggregation", ValueType::kString)},
                      .outputs = {TensorSpecOf("score", DType::kF32, {-1})}};
  for (const char* name : {"row", "start", "end"})
    signature.outputs.push_back(TensorSpecOf(name, DType::kI64, {-1}));
  for (const char* name : {"label", "word"}) signature.outputs.push_back(ListSpec(name));
  Items::AddTextSpecs(signature);
  return {.signature = std::move(signature),
          .feed = std::move(feed),
          .text_output = text.output,
          .labels = LabelsIn(assets, text.width),
          .start = [](const Task& task, const Arguments& arguments, Items& items) {
            return std::make_unique<TagAnswers>(task, arguments, items);
          }};
}

}  // namespace torchd
