#include "core/version/accuracy.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "ATen/TensorOperators.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/view_as_real.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#include "core/version/answers.h"

namespace torchd {
namespace {

// Shorter rows have too few directions for a cosine to say much: one score's is always 1 or -1.
constexpr int64_t kShortRow = 16;
// A value that is at least this large is a mask, which would hide any error beside it.
constexpr double kMask = 1e9;

struct RowPairs {
  std::vector<at::Tensor> references, answers;
};

at::Tensor AsRows(const at::Tensor& tensor) {
  const at::Tensor real = tensor.is_complex() ? at::view_as_real(tensor) : tensor;
  return real.to(at::kDouble).reshape({tensor.dim() > 0 ? tensor.size(0) : 1, -1});
}

at::Tensor CosinesOf(at::Tensor reference, at::Tensor answer) {
  const at::Tensor is_same_mask = reference.abs().lt(kMask).logical_not() &
                                  reference.isclose(answer, 0.01, 0, /*equal_nan=*/true);
  reference = reference.masked_fill(is_same_mask, 0);
  answer = answer.masked_fill(is_same_mask, 0);
  const at::Tensor error = (answer - reference).square().sum(1);
  at::Tensor size = reference.square().sum(1);
  at::Tensor cosines = (answer * reference).sum(1) / (size * answer.square().sum(1)).sqrt();
  if (reference.size(1) < kShortRow) {
    const at::Tensor spread = reference.var(0, /*unbiased=*/false).sum();
    if (spread.item<double>() > 0) size = spread;
    cosines.fill_(1);
  }
  // For two rows of equal norm, this is their cosine.
  return cosines.minimum(1 - (error / (2 * size)))
      .nan_to_num(-1, -1, -1)
      .clamp_min(-1)
      .masked_fill(error == 0, 1);
}

void Count(const at::Tensor& is_kept, Accuracy::Share& share) {
  share.kept += is_kept.sum().item<int64_t>();
  share.all += is_kept.numel();
}

double Fraction(const Accuracy::Share& share) {
  return share.all == 0 ? 1 : static_cast<double>(share.kept) / static_cast<double>(share.all);
}

Accuracy::Share Worst(const std::map<std::string, Accuracy::Share>& by_output) {
  return by_output.empty() ? Accuracy::Share()
                           : std::ranges::min(std::views::values(by_output), {}, Fraction);
}

}  // namespace

bool Accuracy::Meets(const AccuracyConfig& bound) const {
  return cosine >= bound.min_cosine &&
         std::min(Fraction(top_classes), Fraction(if_reversed)) >=
             bound.min_top_classes.value_or(0) &&
         Fraction(labels) >= bound.min_top_classes.value_or(kDefaultClassesKept);
}

std::string Accuracy::ToString() const {
  std::string text = absl::StrFormat("on %d %s of real inputs, the worst cosine to F32 is %.5f",
                                     rows, rows == 1 ? "row" : "rows", cosine);
  if (top_classes.all > 0)
    absl::StrAppend(&text, ", and ", top_classes.kept, " of ", top_classes.all,
                    " top classes are kept");
  if (Fraction(if_reversed) < Fraction(top_classes))
    absl::StrAppend(&text, " (", if_reversed.kept, " if each error had the other sign)");
  if (labels.all > 0)
    absl::StrAppend(&text, ", and ", labels.kept, " of ", labels.all, " labels are kept");
  return text;
}

Accuracy AccuracyOf(std::span<const Values> references, std::span<const Values> answers,
                    std::span<const int64_t> class_counts) {
  Accuracy accuracy;
  std::map<std::string, Accuracy::Share> top_classes;
  std::map<std::string, Accuracy::Share> if_reversed;
  std::map<std::pair<std::string, int64_t>, RowPairs> by_name_and_width;
  std::map<std::string, int64_t> rows_by_name;
  for (size_t i = 0; i < references.size(); ++i) {
    if (!std::ranges::equal(references[i], answers[i], {}, &NamedValue::name, &NamedValue::name))
      return {.cosine = -1, .mean_loss = 2};
    for (size_t j = 0; j < references[i].size(); ++j) {
      const NamedValue& output = references[i][j];
      const at::Tensor reference = AsTensor(output.value);
      const at::Tensor answer = AsTensor(answers[i][j].value);
      if (!reference.defined() || !answer.defined()) {
        accuracy.labels.kept += SameAnswers({output}, {answers[i][j]}) ? 1 : 0;
        ++accuracy.labels.all;
        continue;
      }
      if (reference.sizes() != answer.sizes()) return {.cosine = -1, .mean_loss = 2};
      if (reference.numel() == 0) continue;
      accuracy.rows = std::max(
          accuracy.rows, rows_by_name[output.name] += reference.dim() > 0 ? reference.size(0) : 1);
      if (!reference.is_floating_point() && !reference.is_complex()) {
        Count(reference == answer, accuracy.labels);
        continue;
      }
      if (reference.dim() == 2 && reference.size(1) > 1 && !reference.is_complex() &&
          (class_counts.empty() || std::ranges::count(class_counts, reference.size(1)) > 0)) {
        const at::Tensor top = reference.argmax(1);
        const at::Tensor error = (answer - reference).nan_to_num(0);  // a mask may be infinite
        Count(top == answer.argmax(1), top_classes[output.name]);
        Count(top == (reference - error).argmax(1), if_reversed[output.name]);
      }
      const at::Tensor rows = AsRows(reference);
      RowPairs& pairs = by_name_and_width[{output.name, rows.size(1)}];
      pairs.references.push_back(rows);
      pairs.answers.push_back(AsRows(answer));
    }
  }
  accuracy.top_classes = Worst(top_classes);
  accuracy.if_reversed = Worst(if_reversed);
  std::vector<at::Tensor> cosines;
  cosines.reserve(by_name_and_width.size());
  for (const auto& [key, pairs] : by_name_and_width)
    cosines.push_back(CosinesOf(at::cat(pairs.references), at::cat(pairs.answers)));
  if (cosines.empty()) return accuracy;
  const at::Tensor all = at::cat(cosines);
  accuracy.cosine = all.min().item<double>();
  accuracy.mean_loss = 1 - all.mean().item<double>();
  return accuracy;
}

}  // namespace torchd
