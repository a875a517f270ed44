// The one matrix product, which linear layers, convolutions and attention share.
#include <array>

#include "core/kernels/simd/loops.h"

namespace torchd::simd::TORCHD_ISA {
namespace {

// A tile's sums fill three quarters of the vector registers, and its rows' addresses must fit the
// others.
constexpr int64_t kMostTileRows = 8;
constexpr int64_t TileRowsFor(Arithmetic arithmetic, int64_t vectors) {
  if (arithmetic == Arithmetic::kCrossed) return vectors == kPanelVectors ? 5 : 6;
  return vectors == kPanelVectors ? 6 : kMostTileRows;
}

// Prefetches in each step. Two tiles are enough to fetch as much as one of them reads.
constexpr int64_t FetchesFor(int64_t vectors) { return ((vectors * kLanes) + 31) / 32; }

struct Tile {
  int64_t first_row;
  Rows<float> sums;
  bool adds;
  const char* ahead;
  int64_t ahead_step;  // in bytes, between prefetches
};

// These are in assembly so that the rest of the file needs no more than AVX2 or AVX-512.
// The operands are copies: if one were an array's element, GCC would keep the array in memory.
template <Arithmetic kArithmetic>
TORCHD_INLINE Floats WithProducts(Floats sum, Floats inputs, Floats weights) {
  if constexpr (kArithmetic == Arithmetic::kFloat) {
    sum += inputs * weights;
  } else if constexpr (kArithmetic == Arithmetic::kInt8InPairs) {
    const Ints ones = Ints{} + 0x10001;
    Floats pairs;
    asm("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(inputs), "v"(weights), "vm"(ones));
  } else if constexpr (kArithmetic == Arithmetic::kBf16) {  // NOLINT(bugprone-branch-clone)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  } else if constexpr (kLanes == 16) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  } else {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
  }
  return sum;
}

template <Arithmetic kArithmetic, int64_t kRows, int64_t kVectors>
[[gnu::flatten]] void MultiplyTile(const Product& product, const Tile& tile) {
  constexpr bool kIsInt8 = kArithmetic >= Arithmetic::kInt8;
  std::array<Floats, kRows * kVectors> sums;
  const auto each_sum = [&](auto body) {
    Unrolled<kRows * kVectors>([&](auto i) { body(sums[i], i / kVectors, i % kVectors * kLanes); });
  };
  const Rows<float> totals = tile.sums;
  const int64_t depth = product.depth;
  const int64_t stride = product.weights.stride;
  const int64_t ahead_step = tile.ahead_step;
  const char* ahead = tile.ahead;
  each_sum([&](Floats& sum, int64_t row, int64_t column) {
    kIsInt8 ? Store(totals[row] + column, Floats{}) : void(sum = Floats{});
  });
  for (int64_t tap = 0; tap < product.taps; ++tap) {
    const float* const* const starts = product.inputs + (tap * product.rows) + tile.first_row;
    std::array<const float*, kRows> inputs;
    bool is_padding = true;
    Unrolled<kRows>([&](auto row) {
      is_padding &= starts[row] == product.padding;
      inputs[row] = starts[row] + product.offset;
    });
    if (is_padding) continue;
    const float* weights = product.weights[tap * (depth + (kIsInt8 ? kInt8Trailer : 0))];
    if constexpr (kIsInt8) {
      const float* const cancelling = weights + ((depth + 1) * stride);
      each_sum([&](Floats& sum, int64_t, int64_t column) { sum = Load(cancelling + column); });
    }
    for (int64_t k = 0; k < depth; ++k) {
      Unrolled<FetchesFor(kVectors)>([&](auto) {
        __builtin_prefetch(ahead, 0, 2);
        ahead += ahead_step;
      });
      std::array<Floats, kVectors> factors;
      Unrolled<kVectors>([&](auto i) { factors[i] = Load(weights + (i * kLanes)); });
      Unrolled<kRows>([&](auto row) {
        const Floats input = Splat(inputs[row][k]);
        Unrolled<kVectors>([&](auto i) {
          Floats& sum = sums[(row * kVectors) + i];
          sum = WithProducts<kArithmetic>(sum, input, factors[i]);
        });
      });
      weights += stride;
    }
    if constexpr (kIsInt8) {
      each_sum([&](Floats sum, int64_t row, int64_t column) {
        const Floats exact = __builtin_convertvector(std::bit_cast<Ints>(sum), Floats);
        float* const total = totals[row] + column;
        Store(total, Load(total) + (exact * Load(weights + column) * inputs[row][depth]));
      });
    }
  }
  if constexpr (!kIsInt8) {
    if (tile.adds)
      each_sum([&](Floats& sum, int64_t row, int64_t i) { sum += Load(totals[row] + i); });
    each_sum([&](Floats sum, int64_t row, int64_t column) { Store(totals[row] + column, sum); });
  }
}

// These are in assembly since GCC would reorder the steps, and run out of registers.
TORCHD_INLINE Floats WithCrossed(Floats sum, Floats x0, Floats x1, Floats w0, Floats w1) {
  Floats left;
  Floats right;
  asm volatile("vaddps %6, %3, %1; vaddps %5, %4, %2; vfmadd231ps %1, %2, %0"
               : "+v"(sum), "=&v"(left), "=&v"(right)
               : "v"(x0), "v"(x1), "v"(w0), "v"(w1));
  return sum;
}

TORCHD_INLINE Floats WithDirect(Floats sum, Floats x, Floats w) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
}

template <int64_t kRows, int64_t kVectors>
[[gnu::flatten]] void MultiplyCrossedTile(const Product& product, const Tile& tile) {
  const int64_t depth = product.depth;
  const int64_t stride = product.weights.stride;
  const int64_t ahead_step = tile.ahead_step;
  const char* ahead = tile.ahead;
  const float* weights = product.weights.data;
  std::array<const float*, kRows> inputs;
  Unrolled<kRows>([&](auto row) { inputs[row] = product.inputs[tile.first_row + row]; });
  std::array<Floats, kRows * kVectors> sums;
  const auto each_sum = [&](auto body) {
    Unrolled<kRows * kVectors>([&](auto i) { body(sums[i], i / kVectors, i % kVectors); });
  };
  const auto next_factors = [&] {
    Unrolled<FetchesFor(kVectors)>([&](auto) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
    });
    std::array<Floats, kVectors> factors;
    Unrolled<kVectors>([&](auto i) { factors[i] = Load(weights + (i * kLanes)); });
    weights += stride;
    return factors;
  };
  each_sum([&](Floats& sum, int64_t row, int64_t i) {
    sum = Load(product.corrections + (i * kLanes)) + inputs[row][depth];
  });
  for (int64_t k = 0; k < depth; k += 4) {
    const auto even = next_factors();
    const auto odd = next_factors();
    each_sum([&](Floats& sum, int64_t row, int64_t i) {
      sum = WithCrossed(sum, Splat(inputs[row][k]), Splat(inputs[row][k + 1]), even[i], odd[i]);
    });
    Unrolled<2>([&](auto step) {
      const auto factors = next_factors();
      each_sum([&](Floats& sum, int64_t row, int64_t i) {
        sum = WithDirect(sum, Splat(inputs[row][k + 2 + step]), factors[i]);
      });
    });
  }
  const Rows<float> totals = tile.sums;
  each_sum([&](Floats& sum, int64_t row, int64_t) { sum *= inputs[row][depth + 1]; });
  each_sum([&](Floats sum, int64_t row, int64_t i) { Store(totals[row] + (i * kLanes), sum); });
}

using TileFunction = void (*)(const Product&, const Tile&);
constexpr int64_t kTileShapes = kPanelVectors * kMostTileRows;

// By arithmetic, then vectors, then rows.
constexpr auto kTileFunctions = []<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>) {
  constexpr auto kPick = []<int64_t kAt>() -> TileFunction {
    constexpr auto kArithmetic = static_cast<Arithmetic>(kAt / kTileShapes);
    constexpr int64_t kVectors = (kAt % kTileShapes / kMostTileRows) + 1;
    constexpr int64_t kRows = (kAt % kMostTileRows) + 1;
    if constexpr (kRows > TileRowsFor(kArithmetic, kVectors) ||
                  ((kArithmetic == Arithmetic::kBf16 || kArithmetic == Arithmetic::kCrossed) &&
                   kLanes < 16))
      return nullptr;
    else if constexpr (kArithmetic == Arithmetic::kCrossed)
      return MultiplyCrossedTile<kRows, kVectors>;
    else
      return MultiplyTile<kArithmetic, kRows, kVectors>;
  };
  return std::array{kPick.template operator()<kIndex>()...};
}(std::make_integer_sequence<int64_t, 5 * kTileShapes>());

// Divides the rows evenly, as a tile of few rows is slow. Calls run(function, tile, rows) for each.
template <typename Run>
TORCHD_INLINE void ForEachTile(const Product& product, Run run) {
  const int64_t vectors = PartsIn(product.columns, kLanes);
  const TileFunction* const by_rows =
      &kTileFunctions[(static_cast<int64_t>(product.arithmetic) * kTileShapes) +
                      ((vectors - 1) * kMostTileRows)];
  const auto tiles =
      static_cast<int>(PartsIn(product.rows, TileRowsFor(product.arithmetic, vectors)));
  const int fewest = static_cast<int>(product.rows) / tiles;
  const int with_more = static_cast<int>(product.rows) % tiles;
  const int64_t fetches = product.taps * product.depth * FetchesFor(vectors);
  Tile tile{.ahead = reinterpret_cast<const char*>(product.weights.data)};
  if (product.ahead_words > 0) {
    tile.ahead = reinterpret_cast<const char*>(product.ahead);
    tile.ahead_step = Lesser(64, PartsIn(4 * product.ahead_words, fetches * tiles));
  }
  for (int i = 0; i < tiles; ++i) {
    const int rows = fewest + (i < with_more ? 1 : 0);
    run(by_rows[rows - 1], tile, rows);
    tile.first_row += rows;
    tile.ahead += fetches * tile.ahead_step;
  }
}

}  // namespace

void Multiply(const Product& product, const Output& output, const int64_t* places) {
  alignas(64) std::array<float, kMostTileRows * kPanelWidth> sums;
  ForEachTile(product, [&](TileFunction multiply, Tile& tile, int64_t rows) {
    // The output's memory is fetched while the sums are made.
    for (int64_t row = tile.first_row; row < tile.first_row + rows; ++row) {
      for (int64_t place = places[row]; place < places[row] + product.columns; place += 16) {
        __builtin_prefetch(output.data + place);
        if (output.residual != nullptr) __builtin_prefetch(output.residual + place);
      }
    }
    tile.sums = {sums.data(), kPanelWidth};
    multiply(product, tile);
    FinishAt({sums.data(), kPanelWidth}, rows, product.columns, output, places + tile.first_row);
  });
}

void MultiplyInto(const Product& product, Rows<float> sums, bool adds) {
  ForEachTile(product, [&](TileFunction multiply, Tile& tile, int64_t /*rows*/) {
    tile.sums = {sums[tile.first_row], sums.stride};
    tile.adds = adds;
    multiply(product, tile);
  });
}

}  // namespace torchd::simd::TORCHD_ISA
