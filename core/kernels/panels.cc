#include "core/kernels/panels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/kernels/epilogue.h"
#include "core/kernels/primitive.h"
#include "core/kernels/vectors.h"

namespace torchd {
namespace {

// A tile's sums fill 12 of the 16 vector registers.
constexpr int64_t kTileRows = 6;
constexpr int64_t kPanelWidth = 16;
// A panel's slice of this many inputs stays in the L1 cache, and a band of rows in the L2 cache.
constexpr int64_t kMaxSlice = 384;
constexpr int64_t kMaxBand = 144;

struct Product {
  const float* in;
  const float* weights;
  const float* bias;
  const float* residual;  // may be null
  float* out;
  int64_t inputs, outputs;
  Activation activation;  // kNone, kRelu or kGelu
};

// Some rows, and some of the inputs of one panel.
struct Slice {
  int64_t first_row, end_row, column, first_input, inputs;
  const float* next;  // the weights that will be needed after these
};

// With the error function of Abramowitz and Stegun (7.1.26), as in LibTorch and oneDNN.
[[gnu::always_inline]] inline float Gelu(float x) {
  const float t = 1 / (1 + (0.3275911F / std::numbers::sqrt2_v<float> * std::abs(x)));
  float series = 0.5F * 1.061405429F;
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    series = (series * t) + (0.5F * term);
  const float tail = series * t * ExpOfNegative(-0.5F * x * x);
  return x * (x < 0 ? tail : 1 - tail);
}

// EightFloats without the attributes that a template argument cannot carry.
using Register [[gnu::vector_size(32)]] = float;

// `ahead` is fetched meanwhile, as the weights of a large model come from main memory.
template <int64_t kRows>
[[gnu::always_inline]] inline void AddTile(const Product& product, const Slice& slice, int64_t row,
                                           const float* ahead) {
  const int64_t stride = product.inputs;
  const float* in = product.in + (row * stride) + slice.first_input;
  const float* weights =
      product.weights + (slice.column * stride) + (slice.first_input * kPanelWidth);
  std::array<std::array<Register, 2>, kRows> sums{};
  for (const float* const end = in + slice.inputs; in < end; ahead += 4) {
    __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 4
    for (int step = 0; step < 4; ++step, ++in, weights += kPanelWidth) {
#pragma GCC unroll 6
      for (int64_t i = 0; i < kRows; ++i) {
        sums[i][0] += EightAt(weights) * in[i * stride];
        sums[i][1] += EightAt(weights + 8) * in[i * stride];
      }
    }
  }
  const bool is_first = slice.first_input == 0;
  const float* const residual = is_first ? product.residual : nullptr;
  float* const out = product.out;
  const float* const bias = product.bias + slice.column;
  const int64_t outputs = product.outputs;
  const int64_t start = (row * outputs) + slice.column;
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kRows; ++i) {
    const int64_t place = start + (i / 2 * outputs) + (i % 2 * 8);
    EightFloats sum = sums[i / 2][i % 2] + EightAt(is_first ? bias + (i % 2 * 8) : out + place);
    if (residual != nullptr) sum += EightAt(residual + place);
    EightAt(out + place) = sum;
  }
}

template <int64_t kRows = kTileRows>
[[gnu::always_inline]] inline void AddTileOfUpTo(const Product& product, const Slice& slice,
                                                 int64_t row, const float* ahead) {
  if (slice.end_row - row >= kRows) return AddTile<kRows>(product, slice, row, ahead);
  if constexpr (kRows > 1) AddTileOfUpTo<kRows - 1>(product, slice, row, ahead);
}

[[gnu::target("avx2,fma")]] void AddSlice(const Product& product, const Slice& slice) {
  for (int64_t row = slice.first_row, tile = 0; row < slice.end_row; row += kTileRows, ++tile)
    AddTileOfUpTo(product, slice, row, slice.next + (tile % kPanelWidth * slice.inputs));
}

// REQUIRES: `activation` is kGelu or kRelu.
[[gnu::target("avx2,fma")]] void Activate(Activation activation, float* values, int64_t count) {
  if (activation == Activation::kGelu) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) values[i] = Gelu(values[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = Relu(values[i]);
  }
}

// The size of equal parts of `total`, each a multiple of `step` and at most `most`.
int64_t EvenPart(int64_t total, int64_t most, int64_t step) {
  return at::divup(at::divup(total, at::divup(total, most)), step) * step;
}

void MultiplyBand(const Product& product, int64_t first_row, int64_t end_row, int64_t first_column,
                  int64_t end_column) {
  const int64_t most = EvenPart(product.inputs, kMaxSlice, 4);
  for (int64_t input = 0; input < product.inputs; input += most) {
    const int64_t inputs = std::min(most, product.inputs - input);
    for (int64_t column = first_column; column < end_column; column += kPanelWidth) {
      const int64_t next = std::min(column + kPanelWidth, end_column - kPanelWidth);
      AddSlice(product, {first_row, end_row, column, input, inputs,
                         product.weights + (next * product.inputs) + (input * kPanelWidth)});
    }
  }
  for (int64_t row = first_row; row < end_row && product.activation != Activation::kNone; ++row) {
    Activate(product.activation, product.out + (row * product.outputs) + first_column,
             end_column - first_column);
  }
}

void Multiply(const Product& product, int64_t rows) {
  const int64_t band = EvenPart(rows, kMaxBand, kTileRows);
  const int64_t panels = product.outputs / kPanelWidth;
  const int64_t grain = kParallelGrain / (band * product.inputs);
  at::parallel_for(0, at::divup(rows, band) * panels, grain, [&](int64_t first, int64_t end) {
    while (first < end) {
      const int64_t row = first / panels * band;
      const int64_t panel = first % panels;
      const int64_t count = std::min(end - first, panels - panel);
      MultiplyBand(product, row, std::min(row + band, rows), panel * kPanelWidth,
                   (panel + count) * kPanelWidth);
      first += count;
    }
  });
}

}  // namespace

bool Panels::Suit(const at::Tensor& weight) {
  return !CpuHas(dnnl::cpu_isa::avx512_core) && weight.size(0) % kPanelWidth == 0 &&
         weight.size(1) % 4 == 0;
}

Panels::Panels(const at::Tensor& weight, at::Tensor bias)
    : outputs_(weight.size(0)), inputs_(weight.size(1)), bias_(std::move(bias)) {
  PackedWeights packed;
  const at::Tensor panels = weight.unflatten(0, {-1, kPanelWidth});
  packed.Set(panels,
             {panels.sizes().vec(), dnnl::memory::data_type::f32, dnnl::memory::format_tag::acb});
  weights_ = packed.Current()->bytes;
}

at::Tensor Panels::Run(const at::Tensor& input, const at::Tensor& output,
                       const at::Tensor& residual, const Epilogue& epilogue) const {
  const bool adds = HasLayoutOf(residual, output);
  const bool is_fusable =
      epilogue.activation == Activation::kRelu || epilogue.activation == Activation::kGelu;
  const Activation fused =
      is_fusable && adds == residual.defined() ? epilogue.activation : Activation::kNone;
  Multiply({.in = input.const_data_ptr<float>(),
            .weights = static_cast<const float*>(weights_->data()),
            .bias = bias_.const_data_ptr<float>(),
            .residual = adds ? residual.const_data_ptr<float>() : nullptr,
            .out = output.mutable_data_ptr<float>(),
            .inputs = inputs_,
            .outputs = outputs_,
            .activation = fused},
           input.numel() / inputs_);
  return FinishEpilogue(output, adds ? at::Tensor() : residual, epilogue, fused);
}

}  // namespace torchd
