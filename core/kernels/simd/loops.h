// The functions of this folder. Kernels, in kernels.h, says what most of them do.
#pragma once

#include "core/kernels/simd/vector.h"

namespace torchd::simd::TORCHD_ISA {

// product.cc
void Multiply(const Product& product, const Output& output, const int64_t* places);
// Writes whole vectors of plain sums, or adds to them. REQUIRES: the arithmetic is not int8.
void MultiplyInto(const Product& product, Rows<float> sums, bool adds);

// finish.cc
void FinishAt(Rows<const float> sums, int64_t rows, int64_t columns, const Output& output,
              const int64_t* places);
void Finish(Rows<const float> sums, int64_t rows, int64_t columns, const Output& output,
            int64_t stride);

// operands.cc
void Transpose(Rows<const float> from, int64_t rows, int64_t columns, Rows<float> to);
void RoundToBf16(const float* values, int64_t count, float* words);
void Quantize(const float* values, int64_t count, int64_t padded, float limit, float* scratch,
              float* words);

// crossing.cc
bool CrossWeights(Rows<const float> weights, int64_t depth, int64_t columns, float typical,
                  float* corrections);
bool CrossInputs(const float* const* taps, int64_t step, int64_t count, int64_t offset,
                 int64_t depth, float typical, const float* reach, float* row);

// channels.cc
void ConvolveChannels(const float* image, const Windows& windows, int64_t row, int64_t channels,
                      const float* weights, const Output& output);
void Pool(const float* image, const Windows& windows, int64_t row, int64_t channels, float* output);
void Average(Rows<const float> values, int64_t rows, int64_t columns, const float* centers,
             float* means);

// winograd.cc
inline constexpr int64_t kWinogradSlice = 32;  // input channels whose weights are spread at once
inline constexpr int64_t kWinogradScratch =
    ((kWinogradPoints * (kMostWinogradTiles + 1)) + (6 * kWinogradSlice)) * kPanelWidth;
bool SpreadTiles(const float* input, const WinogradTiles& tiles, int64_t first, int64_t end,
                 float limit);
void ConvolveTiles(const WinogradTiles& tiles, const float* weights, int64_t columns,
                   const Output& output, float* scratch);

// attention.cc
void Attend(const AttentionHead& head, float* scratch);
int64_t AttentionScratch(int64_t keys, int64_t width, int64_t value_width);

// rows.cc
void Dot(Rows<const float> matrix, int64_t rows, const float* vector, int64_t depth, float* dots);
void Normalize(const Normalization& norm, const float* input, float* output);
void SoftmaxOfRow(const float* scores, int64_t count, float* weights);
void Step(const Cell& cell);

}  // namespace torchd::simd::TORCHD_ISA
