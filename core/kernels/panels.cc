#include "core/kernels/panels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <utility>

#include "core/kernels/cpu.h"
#include "core/kernels/crossing.h"
#include "core/kernels/operators.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

// A band's slice of the inputs stays in the L2 cache while the panels pass by.
constexpr int64_t kMostBandRows = 144;
constexpr int64_t kFewestBandRows = 24;
constexpr int64_t kMostSliceWords = 512;
// With fewer rows, reading the weights takes longer than multiplying them.
constexpr int64_t kFewestCrossedRows = 32;

bool IsInt8(simd::Arithmetic arithmetic) { return arithmetic >= simd::Arithmetic::kInt8; }

// The size of equal parts of `total`, each at most `most`, rounded up to a multiple of `step`.
int64_t EvenPart(int64_t total, int64_t most, int64_t step = 1) {
  return at::divup(at::divup(total, at::divup(total, most)), step) * step;
}

// Bands are equally tall, and numerous enough that the threads get equally many panels of them.
int64_t BandsFor(int64_t rows, int64_t panels) {
  const int64_t threads = at::get_num_threads();
  int64_t bands = at::divup(rows, kMostBandRows);
  while (bands * panels % threads != 0 && bands * panels < 16 * threads &&
         rows / (bands + 1) >= kFewestBandRows)
    ++bands;
  return bands;
}

// Outputs by words: each tap's words and trailer, in order.
at::Tensor InWords(const at::Tensor& weight, simd::Arithmetic arithmetic) {
  if (arithmetic == simd::Arithmetic::kFloat) return weight.flatten(1);
  const at::Tensor dense = Contiguous(weight.flatten(0, 1));
  simd::Windows rows{.across = {.inputs = dense.size(0), .input_step = dense.size(1)}};
  const float limit = arithmetic == simd::Arithmetic::kInt8InPairs ? 63 : 127;
  const at::Tensor narrowed = Narrowed(FloatsOf(dense), rows, dense.size(1), arithmetic, limit);
  if (!IsInt8(arithmetic)) return narrowed.view({weight.size(0), -1});

  const int64_t words = WordsFor(dense.size(1), arithmetic);
  const at::Tensor result = NewTensor({dense.size(0), words + simd::kInt8Trailer});
  const simd::Rows<const float> from{FloatsOf(narrowed), words + 1};
  const simd::Rows<float> to{result.mutable_data_ptr<float>(), result.size(1)};
  for (int64_t row = 0; row < dense.size(0); ++row) {
    const auto* const raised = reinterpret_cast<const uint8_t*>(from[row]);
    auto* const signed_values = reinterpret_cast<int8_t*>(to[row]);
    uint32_t sum = 0;  // it may wrap, as the product's sums then wrap back
    for (int64_t i = 0; i < 4 * words; ++i) {
      signed_values[i] = static_cast<int8_t>(raised[i] - 128);
      sum += raised[i] - 128U;
    }
    to[row][words] = from[row][words];
    to[row][words + 1] = std::bit_cast<float>(0U - (128U * sum));
  }
  return result.view({weight.size(0), -1});
}

}  // namespace

Panels::Panels(const at::Tensor& weight, int64_t groups, simd::Arithmetic arithmetic)
    : arithmetic_(arithmetic),
      outputs_(weight.size(0)),
      taps_(weight.size(1)),
      inputs_(weight.size(2)),
      tap_words_(WordsFor(inputs_, arithmetic) + (IsInt8(arithmetic) ? simd::kInt8Trailer : 0)),
      padding_(groups * tap_words_) {
  PlanPanels(groups);
  PlanSlices();
  const at::Tensor words = InWords(weight, arithmetic);
  packed_ = NewPackedBuffer(words.numel(), [&](float* packed) {
    for (const auto& [first, outputs, first_input] : panels_) {
      CopyMatrix(FloatsOf(words) + (first * words.stride(0)), words.stride(1), words.stride(0),
                 words.size(1), outputs, {packed + (first * words.size(1)), outputs});
    }
  });
  if (arithmetic == simd::Arithmetic::kFloat && groups == 1 &&
      GainsFromCrossing(outputs_, taps_, inputs_))
    PlanCrossing();
}

// Panels are equally wide, as a narrow one is slow.
void Panels::PlanPanels(int64_t groups) {
  const int64_t lanes = Simd().lanes;
  const int64_t each = outputs_ / groups;
  const int64_t vectors = at::divup(each, lanes);
  const int64_t count = at::divup(each, Simd().panel_width);
  const auto start = [&](int64_t i) {
    return std::min(at::divup(i * vectors, count) * lanes, each);
  };
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t i = 0; i < count; ++i)
      panels_.push_back({(group * each) + start(i), start(i + 1) - start(i), group * inputs_});
  }
}

// An int8 tap is never cut, as its trailer is for all of it.
void Panels::PlanSlices() {
  const int64_t depth = WordsFor(inputs_, arithmetic_);
  const int64_t taps = EvenPart(taps_, std::max<int64_t>(1, kMostSliceWords / depth));
  const int64_t words = IsInt8(arithmetic_) ? depth : EvenPart(depth, kMostSliceWords, 16);
  for (int64_t tap = 0; tap < taps_; tap += taps) {
    for (int64_t word = 0; word < depth; word += words)
      slices_.push_back({tap, std::min(taps, taps_ - tap), word, std::min(words, depth - word)});
  }
}

void Panels::PlanCrossing() {
  const float typical =
      TypicalSize({WeightsOf(panels_[0]), static_cast<size_t>(outputs_ * taps_ * inputs_)});
  if (typical == 0) return;
  for (Slice& slice : slices_) {
    slice.corrections.resize(outputs_ + simd::kMostLanes);
    slice.reach = ReachOfInputs({WeightsOf(panels_[0], slice), panels_[0].outputs},
                                slice.taps * slice.words, typical);
    for (const Panel& panel : panels_) {
      float* const corrections = &slice.corrections[panel.first_output];
      if (Simd().cross_weights({WeightsOf(panel, slice), panel.outputs}, slice.taps * slice.words,
                               panel.outputs, typical, corrections))
        typical_weight_ = typical;
      else
        corrections[0] = NAN;
    }
  }
}

const float* Panels::WeightsOf(const Panel& panel, const Slice& slice) const {
  return static_cast<const float*>(packed_->data()) + (panel.first_output * taps_ * tap_words_) +
         (((slice.first_tap * tap_words_) + slice.first_word) * panel.outputs);
}

void Panels::MultiplyBand(const Band& band, int64_t first, int64_t end, bool backwards,
                          float* scratch, const simd::Output& output) const {
  const int64_t rows = std::ssize(band.places);
  const int64_t panels = end - first;
  const auto panel_at = [&](int64_t i) { return panels_[backwards ? end - 1 - i : first + i]; };
  for (const Slice& slice : slices_) {
    std::optional<CrossedRows> crossed;
    for (int64_t i = 0; i < panels; ++i) {
      const Panel panel = panel_at(i);
      simd::Product product{.arithmetic = arithmetic_,
                            .inputs = &band.inputs[slice.first_tap * rows],
                            .offset = panel.first_input + slice.first_word,
                            .padding = padding_.data(),
                            .rows = rows,
                            .taps = slice.taps,
                            .depth = slice.words,
                            .weights = {WeightsOf(panel, slice), panel.outputs},
                            .columns = panel.outputs};
      if (i + 1 < panels || &slice != &slices_.back()) {
        const Panel next = panel_at(i + 1 < panels ? i + 1 : 0);
        const Slice& its_slice = i + 1 < panels ? slice : (&slice)[1];
        product.ahead = WeightsOf(next, its_slice);
        product.ahead_words = its_slice.taps * its_slice.words * next.outputs;
      }
      simd::Output part = output.From(0, panel.first_output);
      if (&slice != &slices_.front())
        part = {part.data, part.data, nullptr, nullptr, part.activation};
      if (&slice != &slices_.back()) part.activation = Activation::kNone;
      const float* const corrections =
          scratch != nullptr ? &slice.corrections[panel.first_output] : nullptr;
      if (corrections == nullptr || std::isnan(*corrections)) {
        Simd().multiply(product, part, band.places.data());
        continue;
      }
      if (!crossed)
        crossed.emplace(product, band.places.data(), typical_weight_, slice.reach.data(), scratch);
      crossed->Multiply(product, corrections, part);
    }
  }
}

void Panels::Multiply(const float* input, const simd::Windows& windows,
                      const simd::Output& output) const {
  simd::Windows read = windows;
  at::Tensor narrowed;
  if (arithmetic_ != simd::Arithmetic::kFloat) {
    narrowed = Narrowed(input, read, inputs_, arithmetic_);
    input = FloatsOf(narrowed);
  }
  // A layer that runs again at once, as a recurrent one does, starts with the panels that are still
  // in the cache.
  thread_local const Panels* ran_forwards = nullptr;
  const bool backwards = ran_forwards == this;
  ran_forwards = backwards ? nullptr : this;

  const int64_t rows = RowCount(windows);
  const int64_t panels = std::ssize(panels_);
  const int64_t bands = BandsFor(rows, panels);
  // Where they can, bands have whole tiles of rows.
  const auto start = [&](int64_t band) {
    return band == bands ? rows : ((band * rows / bands) + 3) / 6 * 6;
  };
  at::Tensor memory;
  simd::Rows<float> scratch;
  if (typical_weight_ > 0 && rows >= kFewestCrossedRows) {
    memory = NewTensor(
        {at::get_num_threads(),
         ((rows / bands) + 12) * CrossedRows::RowSize(slices_[0].taps * slices_[0].words)});
    scratch = {memory.mutable_data_ptr<float>(), memory.size(1)};
  }
  // With few rows, the time goes on reading the weights.
  const int64_t cost = std::max<int64_t>(rows / bands, 4) * taps_ * tap_words_ * panels_[0].outputs;
  InParallel(bands * panels, cost, kProductGrain, [&](int64_t first, int64_t end) {
    Band band;
    while (first < end) {
      const int64_t row = start(first / panels);
      const int64_t panel = first % panels;
      const int64_t count = std::min(end - first, panels - panel);
      band.Locate(input, read, padding_.data(), row, start((first / panels) + 1) - row);
      MultiplyBand(band, panel, panel + count, backwards, scratch[at::get_thread_num()], output);
      first += count;
    }
  });
}

}  // namespace torchd
