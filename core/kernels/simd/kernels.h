// torchd's own vectorised loops. They work on raw memory and on one thread; their callers in
// core/kernels check arguments, allocate and divide the work.
//
// The sources in this folder are compiled twice, for AVX2 and for AVX-512. They must define nothing
// outside their instruction set's namespace, not even by instantiating a library's template that is
// not inlined, or the linker could give AVX-512 code to a CPU that lacks it. The build checks.
#pragma once

#include <cstdint>

#include "core/kernels/activation.h"

namespace torchd::simd {

// The lanes of the widest vector. Packed weights are followed by this many readable words.
inline constexpr int64_t kMostLanes = 16;

template <typename Element>
struct Rows {
  Element* data = nullptr;
  int64_t stride = 0;

  [[gnu::always_inline]] Element* operator[](int64_t row) const { return data + (row * stride); }
};

// Where sums go, and what is done to them: activation(sum * scale + bias + residual).
struct Output {
  float* data = nullptr;
  const float* residual = nullptr;  // laid out as `data`; may be null, or `data` itself
  const float* scale = nullptr;     // for each column; may be null
  const float* bias = nullptr;      // likewise
  Activation activation = Activation::kNone;

  [[gnu::always_inline]] Output From(int64_t place, int64_t column) const {
    const auto after = [](const float* all, int64_t count) { return all ? all + count : all; };
    return {data + place + column, after(residual, place + column), after(scale, column),
            after(bias, column), activation};
  }
};

// How a product reads its operands' 32-bit words, which are typed as floats whatever they hold.
enum class Arithmetic : uint8_t {
  kFloat,
  kBf16,         // two values in a word
  kInt8,         // four; needs VNNI
  kInt8InPairs,  // sums pairs of products in 16 bits, so the weights may have only 7 bits
  kCrossed,      // F32, as core/kernels/crossing.h describes; needs AVX-512, and has one tap
};

// In int8, each tap's words are followed by this many more: the F32 scale, and then, for weights,
// the sum that cancels the 128 which is added to every input.
inline constexpr int64_t kInt8Trailer = 2;

// Some rows of inputs times one panel of weights. A row is gathered from `taps` runs of `depth`
// words, so a convolution needs no copy of its windows.
struct Product {
  Arithmetic arithmetic = Arithmetic::kFloat;
  const float* const* inputs = nullptr;  // for each tap, for each row
  int64_t offset = 0;                    // added to each of `inputs`
  const float* padding = nullptr;        // the input that stands for zeros, and may be skipped
  int64_t rows = 0;
  int64_t taps = 1;
  int64_t depth = 0;
  Rows<const float> weights;  // a row for each word of each tap
  int64_t columns = 0;        // at most Kernels::panel_width
  // Memory to fetch meanwhile, as a large model's weights are in no cache.
  const float* ahead = nullptr;
  int64_t ahead_words = 0;
  const float* corrections = nullptr;  // for kCrossed: from Kernels::cross_weights
};

// A sliding window along one dimension of channels-last images. Steps are distances in memory.
struct Axis {
  int64_t inputs = 1, outputs = 1;
  int64_t size = 1, stride = 1, dilation = 1, padding = 0;
  int64_t input_step = 0, output_step = 0;

  // The input under a tap of an output's window, which may be outside the image.
  [[gnu::always_inline]] int64_t InputAt(int64_t output, int64_t tap) const {
    return (output * stride) + (tap * dilation) - padding;
  }
  [[gnu::always_inline]] bool Has(int64_t input) const {
    return static_cast<uint64_t>(input) < static_cast<uint64_t>(inputs);
  }
};

struct Windows {
  Axis images, down, across;
};

// Winograd's method makes a tile of 4 x 4 outputs from 6 x 6 inputs. After a transform, each of
// those 36 points is one matrix product over the channels.
inline constexpr int64_t kWinogradTile = 4;
inline constexpr int64_t kWinogradPoints = 36;
inline constexpr int64_t kMostWinogradTiles = 48;

struct WinogradTiles {
  Windows windows;
  int64_t first, count;  // numbered by image, then down, then across
  int64_t channels;      // of the input
  Rows<float> points;    // for each point: for each tile, its channels
};

struct AttentionHead {
  Rows<const float> query, key, value;
  Rows<const float> added;      // a float mask, if there is one
  Rows<const uint8_t> allowed;  // a bool mask, if there is one
  Rows<float> output;
  int64_t first_query, end_query, keys, width, value_width;
  float scale;
  float if_all_masked;  // the answer to a query that may see no key
  bool is_causal;
  Arithmetic arithmetic;  // kFloat or kBf16
};

struct Normalization {
  const float* weight;  // may be null
  const float* bias;    // likewise
  int64_t width;
  float epsilon;
  bool centers;  // false for an RMS norm
};

// One step of an LSTM or a GRU, for one sequence. Gates are in PyTorch's order.
struct Cell {
  const float* from_input;
  const float* from_hidden;
  float* hidden;
  float* memory;  // null for a GRU
  int64_t width;
};

struct Kernels {
  int64_t lanes;
  int64_t panel_width;

  // `places` has each row's offset in the output.
  void (*multiply)(const Product& product, const Output& output, const int64_t* places);

  // The output's rows are `stride` apart. They may be the same memory as `sums`.
  void (*finish)(Rows<const float> sums, int64_t rows, int64_t columns, const Output& output,
                 int64_t stride);

  // `from` has `rows` rows, and `to` has `columns` rows.
  void (*transpose)(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to);

  // Writes (count + 1) / 2 words. REQUIRES: the CPU has AVX-512's BF16 instructions.
  void (*round_to_bf16)(const float* values, int64_t count, float* words);

  // Rotates `values`, which spreads outliers and keeps dot products, and rounds them to at most
  // `limit` steps either side of 128. Writes `padded / 4` words and the scale, which is NaN if a
  // value is not finite. `scratch` has `padded` floats: `count` rounded up to a multiple of 32.
  void (*quantize)(const float* values, int64_t count, int64_t padded, float limit, float* scratch,
                   float* words);

  // These prepare operands for Arithmetic::kCrossed, and return whether they are fit for it.
  // `typical` is the size of a typical weight. REQUIRES: `depth` is a multiple of kMostLanes.
  bool (*cross_weights)(Rows<const float> weights, int64_t depth, int64_t columns, float typical,
                        float* corrections);
  // Joins `count` taps, whose addresses are `step` apart, into `row`. It ends with two more floats.
  bool (*cross_inputs)(const float* const* taps, int64_t step, int64_t count, int64_t offset,
                       int64_t depth, float typical, const float* reach, float* row);

  // Each makes one row of one image. `weights` has a row of channels for each tap.
  void (*convolve_channels)(const float* image, const Windows& windows, int64_t row,
                            int64_t channels, const float* weights, const Output& output);
  void (*pool)(const float* image, const Windows& windows, int64_t row, int64_t channels,
               float* output);

  // Fills in the points of tiles [first, end). Returns false if an input is NaN or above `limit`.
  bool (*spread_tiles)(const float* input, const WinogradTiles& tiles, int64_t first, int64_t end,
                       float limit);
  // `weights` is one panel of a 3 x 3 convolution, as for `multiply`.
  void (*convolve_tiles)(const WinogradTiles& tiles, const float* weights, int64_t columns,
                         const Output& output, float* scratch);
  int64_t winograd_scratch;

  void (*attend)(const AttentionHead& head, float* scratch);
  int64_t (*attention_scratch)(int64_t keys, int64_t width, int64_t value_width);

  // The dot product of `vector` with each row.
  void (*dot)(Rows<const float> matrix, int64_t rows, const float* vector, int64_t depth,
              float* dots);

  void (*normalize)(const Normalization& norm, const float* input, float* output);
  void (*softmax)(const float* scores, int64_t count, float* weights);

  // Each column's mean; or, if `centers` is not null, its mean squared distance from its center.
  void (*average)(Rows<const float> values, int64_t rows, int64_t columns, const float* centers,
                  float* means);

  void (*step)(const Cell& cell);
};

namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace torchd::simd
