// Divides a convolution by Winograd's method into rounds of tiles, and among threads.
#include <atomic>

#include "core/kernels/cpu.h"
#include "core/kernels/panels.h"
#include "core/kernels/tensors.h"

namespace torchd {
namespace {

// Anything larger may be a marker for missing data, whose rounding error would swamp its
// neighbours.
constexpr float kLargestInput = 1024;

// What the transforms cost, in the time of a multiplication of one tile's 36 points: that of the
// weights for each round, and those of a tile for each of its input and output channels.
constexpr double kWeightsCost = 3;
constexpr double kChannelCost = 8;

}  // namespace

bool Panels::MultiplyInTiles(const float* input, const simd::Windows& windows,
                             const simd::Output& output) const {
  const int64_t total = windows.images.outputs *
                        at::divup(windows.down.outputs, simd::kWinogradTile) *
                        at::divup(windows.across.outputs, simd::kWinogradTile);
  const int64_t rounds = at::divup(total, simd::kMostWinogradTiles);
  const double per_tile = 1 + (kChannelCost / static_cast<double>(inputs_)) +
                          (kChannelCost / static_cast<double>(outputs_));
  if ((static_cast<double>(total) * per_tile) + (static_cast<double>(rounds) * kWeightsCost) >
      static_cast<double>(RowCount(windows) * taps_) / simd::kWinogradPoints)
    return false;

  const simd::Kernels& kernels = Simd();
  // Threads take whole rounds if there are enough. Otherwise they share each round.
  const int64_t threads = at::get_num_threads();
  const bool shares_rounds = total < threads * simd::kMostWinogradTiles / 2;
  const int64_t parts = shares_rounds ? rounds : at::divup(rounds, threads) * threads;
  // The odd vector keeps a tile's points out of each other's cache sets.
  const int64_t stride = ((at::divup(at::divup(total, parts) * inputs_, 32) * 2) + 1) * 16;
  const at::Tensor memory =
      NewTensor({threads, (simd::kWinogradPoints * stride) + kernels.winograd_scratch});
  const simd::Rows<float> scratch{memory.mutable_data_ptr<float>(), memory.size(1)};
  std::atomic<bool> is_moderate = true;
  const auto spread_over = [](bool is_parallel, int64_t count, const auto& body) {
    is_parallel ? at::parallel_for(0, count, 1, body) : body(0, count);
  };
  spread_over(!shares_rounds, parts, [&](int64_t first_part, int64_t end_part) {
    const int own = at::get_thread_num();
    for (int64_t part = first_part; part < end_part && is_moderate; ++part) {
      const int64_t start = part * total / parts;
      const simd::WinogradTiles tiles{windows,
                                      start,
                                      ((part + 1) * total / parts) - start,
                                      inputs_,
                                      {scratch[own] + kernels.winograd_scratch, stride}};
      spread_over(shares_rounds, tiles.count, [&](int64_t first, int64_t end) {
        if (!kernels.spread_tiles(input, tiles, first, end, kLargestInput)) is_moderate = false;
      });
      if (!is_moderate) return;
      spread_over(shares_rounds, std::ssize(panels_), [&](int64_t first, int64_t end) {
        for (const Panel& panel : std::span(panels_).subspan(first, end - first)) {
          kernels.convolve_tiles(tiles, WeightsOf(panel), panel.outputs,
                                 output.From(0, panel.first_output),
                                 scratch[shares_rounds ? at::get_thread_num() : own]);
        }
      });
    }
  });
  return is_moderate;
}

}  // namespace torchd
