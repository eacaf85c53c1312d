// The integer matrix product that every convolution comes down to. Its integer sums are exact, so
// no result depends on how the work is cut.
#pragma once

#include "call.h"
#include "quantise.h"

namespace covidnets {
namespace {

constexpr int kPanel = 16;         // columns of weights that are stored together
constexpr int kTile = 2 * kLanes;  // columns that are multiplied together

// A panel is rows of kPanel words: the columns' terms for `Sums`; their weights, in the order in
// which `Format::word` takes the rows; the values of their units; and their biases.
template <class Format>
INLINE size_t panel_words(int depth) {
  return size_t(depth / kGroup * Format::kWords + 3) * kPanel;
}

struct Destination {
  float* to;
  size_t pitch;
  const float* residual = nullptr;  // has the same pitch
};

// Multiplies `count` quantised rows, a multiple of kRows, by one tile of columns.
//
// The inner loop nearly fills a core's instruction dispatch, so the code round it is kept short.
template <class Format, bool relu, bool residual>
NOINLINE void multiply_tile(const uint32_t* x, int count, int depth, const uint32_t* const columns,
                            Destination out) {
  const size_t panel = panel_words<Format>(depth), second = kLanes < kPanel ? kLanes : panel;
  const uint32_t* const end = columns + panel - 2 * kPanel;
  const uint32_t *const next = columns + max(1, kTile / kPanel) * panel, *ahead = next;
  using Sums = typename Format::Sums;
  constexpr int kWords = Format::kWords;
  auto terms = [&](const uint32_t* header, int r, int v) {
    return Sums::terms(splat(header[Format::word(r, 1, 0)]), load(columns + v * second));
  };
  const Words shared[2] = {terms(x, 0, 0), terms(x, 0, 1)};
  for (; count > 0; count -= kRows) {
    const uint32_t *const header = x, *w = columns + kPanel;
    Sums sums[kRows][2];
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < 2; ++v) {
        sums[r][v].start(Format::kSharedTerm ? shared[v] : terms(header, r, v));
      }
    }
    x += kRows * kWords;
    // Each pass fetches a quarter of the next panel, which may lie as far off as main memory.
    if (ahead >= next + (end - columns - kPanel)) ahead = next;
    do {
      hide(x), hide(w);
      UNROLLED for (int j = 0; j < kWords / 2; ++j, w += 2 * kPanel) {
        if (j % 2 == 0) __builtin_prefetch(ahead + j * 8);
        const Words w0[2] = {load(w), load(w + second)};
        const Words w1[2] = {load(w + kPanel), load(w + kPanel + second)};
        UNROLLED for (int r = 0; r < kRows; ++r) {
          const Words x0 = splat(x[Format::word(r, j, 0)]), x1 = splat(x[Format::word(r, j, 1)]);
          UNROLLED for (int v = 0; v < 2; ++v) sums[r][v].add(x0, x1, w0[v], w1[v]);
        }
      }
      ahead += kWords / 4 * kPanel, x += kRows * kWords;
    } while (w != end);

    const Floats units[2] = {(Floats)load(w), (Floats)load(w + second)};
    const Floats biases[2] = {(Floats)load(w + kPanel), (Floats)load(w + kPanel + second)};
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const Floats unit = (Floats)splat(header[Format::word(r, 0, 0)]);
      UNROLLED for (int v = 0; v < 2; ++v) {
        const Floats sum = __builtin_convertvector((Ints)sums[r][v].total(), Floats);
        Floats value = sum * unit * units[v] + biases[v];
        if (residual) value += load(out.residual + v * kLanes);
        store(out.to + v * kLanes, relu ? max(value, Floats{}) : value);
      }
      out.to += out.pitch, hide(out.to);
      if (residual) out.residual += out.pitch, hide(out.residual);
    }
  }
}

template <class T>
INLINE const T* parameter(const Memory& memory, int offset) {
  return reinterpret_cast<const T*>(memory.parameters + offset);
}

// The same for `columns` columns from `first` on, which `out` begins with.
template <class Format>
INLINE void multiply(const uint32_t* rows, int count, int depth, const uint32_t* weights, int first,
                     int columns, bool relu, Destination out) {
  const auto tile =
      out.residual
          ? (relu ? multiply_tile<Format, true, true> : multiply_tile<Format, false, true>)
          : (relu ? multiply_tile<Format, true, false> : multiply_tile<Format, false, false>);
  for (int column = first; column < first + columns; column += kTile) {
    tile(rows, count, depth,
         weights + column / kPanel * panel_words<Format>(depth) + column % kPanel, out);
    out.to += kTile;
    if (out.residual) out.residual += kTile;
  }
}

// The rows and columns of one task.
struct Task {
  int row, rows, column, end_column;

  Task(const Split& split, int task, int all_rows, int all_columns) {
    // The larger blocks come first, so that the threads end together.
    const int block = task / split.parts, fours = ceil_div(all_rows, kRows);
    const int each = fours / split.blocks, larger = fours % split.blocks;
    row = (block * each + min(block, larger)) * kRows;
    rows = (each + (block < larger)) * kRows;
    const int part = task % split.parts, chunks = all_columns / kGroup;
    column = chunks * part / split.parts * kGroup;
    end_column = chunks * (part + 1) / split.parts * kGroup;
  }
};

// Blocks of at most `limit` rows, as many for each thread. Threads left over share the columns.
INLINE Split split_product(int rows, int columns, int limit, int threads, size_t scratch) {
  const int even = ceil_div(ceil_div(rows, limit), threads) * threads;
  const int blocks = min(even, ceil_div(rows, 2 * kRows));
  return {blocks, min(ceil_div(threads, blocks), columns / kGroup), scratch};
}

INLINE float* pixel(const Memory& memory, const Tensor& tensor, int y, int x) {
  return memory.arena + tensor.offset + (size_t(y) * tensor.width + x) * tensor.pitch;
}

INLINE bool inside(const Tensor& tensor, int y, int x) {
  return y >= 0 && y < tensor.height && x >= 0 && x < tensor.width;
}

}  // namespace
}  // namespace covidnets
