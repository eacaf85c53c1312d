// The int16 matrix product that every convolution comes down to.
//
// A row of activations is scaled to the Euclidean length kRowLength, and export/packing.py bounds
// each column of weights. By Cauchy-Schwarz their product then fits an int32, whatever the input.
// The integer sums are exact, so they do not depend on how the work is cut.
#pragma once

#include "simd.h"
#include "step.h"

namespace covidnets {
namespace {

constexpr float kRowLength = 23000;  // ROW_LENGTH in export/packing.py
constexpr int kRows = 4;             // rows that are quantised and multiplied together
constexpr int kGroup = 32;           // channels; word j of a group pairs channels j and j + 16
constexpr int kPanel = 16;           // columns of weights that are stored together
constexpr int kTile = 2 * kLanes;    // columns that are multiplied together

// A quantised row holds its pairs, then the value of one unit, then its term for `Sums`.
INLINE int row_words(int depth) { return depth / 2 + kLanes; }

// Quantises four rows of `depth` floats into rows that lie `pitch` words apart.
INLINE void quantise(const float* const (&rows)[kRows], int depth, uint32_t* to, size_t pitch) {
  Floats squares[kRows], more[kRows] = {};
  // The floor keeps the scale of an empty row finite.
  UNROLLED for (Floats& sum : squares) sum = splat(1e-30f);
  for (int k = 0; k < depth; k += 2 * kLanes) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const Floats a = load(rows[r] + k), b = load(rows[r] + k + kLanes);
      squares[r] += a * a;
      more[r] += b * b;
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) squares[r] += more[r];
  Vector<float, kRows> units = sum_lanes<float>(squares);
  UNROLLED for (int r = 0; r < kRows; ++r) units[r] = __builtin_sqrtf(units[r]);
  const auto scales = kRowLength / units;
  units *= 1 / kRowLength;

  Sums terms[kRows];
  for (int k = 0; k < depth; k += kGroup) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of a float.
      auto rounded = [&](int c) { return (Words)(load(rows[r] + k + c) * scales[r] + 12582912.f); };
      Words pairs[16 / kLanes];
      UNROLLED for (int v = 0; v < 16 / kLanes; ++v) {
        pairs[v] = (rounded(v * kLanes) & 0xffff) | rounded(v * kLanes + 16) << 16;
        store(to + r * pitch + k / 2 + v * kLanes, pairs[v]);
      }
      if constexpr (Sums::kAddsTerms) {
        UNROLLED for (int v = 0; v < 8 / kLanes; ++v) {
          terms[r].add(pairs[v], pairs[v + 8 / kLanes], Words{}, Words{});
        }
      }
    }
  }
  const auto row_terms =
      sum_lanes<uint32_t>({terms[0].total(), terms[1].total(), terms[2].total(), terms[3].total()});
  UNROLLED for (int r = 0; r < kRows; ++r) {
    to[r * pitch + depth / 2] = ((Vector<uint32_t, kRows>)units)[r];
    to[r * pitch + depth / 2 + 1] = row_terms[r];
  }
}

template <class T>
INLINE const T* parameter(const Memory& memory, int offset) {
  return reinterpret_cast<const T*>(memory.parameters + offset);
}

struct Weights {
  const uint32_t* pairs;  // [column / kPanel][depth / kGroup][8][2][kPanel]: words j and j + 8
  const uint32_t* terms;
  const float* units;
  int depth;

  Weights(const Step& step, const Memory& memory, int depth)
      : pairs(parameter<uint32_t>(memory, step.weights)),
        terms(parameter<uint32_t>(memory, step.weight_terms)),
        units(parameter<float>(memory, step.weight_units)),
        depth(depth) {}

  const uint32_t* at(int column) const {
    return pairs + size_t(column / kPanel) * kPanel * (depth / 2) + column % kPanel;
  }
};

// Multiplies `count` quantised rows, a multiple of kRows, by the columns from `first` to `end`.
// Calls `begin(row, column)` before each tile and `emit(row, column, products)` for each vector.
template <class Begin, class Emit>
INLINE void multiply(const uint32_t* rows, int count, const Weights weights, int first, int end,
                     Begin begin, Emit emit) {
  const size_t words = weights.depth / 2, pitch = row_words(weights.depth);
  const size_t second = weights.at(kLanes) - weights.pairs;
  for (int column = first; column < end; column += kTile) {
    const uint32_t* ahead = weights.at(column + max(kTile, kPanel));
    for (int row = 0; row < count; row += kRows) {
      begin(row, column);
      Sums sums[kRows][2];
      const uint32_t *x = rows + row * pitch, *w = weights.at(column);
      const uint32_t* const x_end = x + words;
      if (row % (4 * kRows) == 0) ahead = weights.at(column + max(kTile, kPanel));
      do {
        UNROLLED for (int j = 0; j < 8; ++j, w += 2 * kPanel) {
          if (j % 2 == 0) __builtin_prefetch(ahead + j * 8);
          const Words w0[2] = {load(w), load(w + second)};
          const Words w1[2] = {load(w + kPanel), load(w + kPanel + second)};
          UNROLLED for (int r = 0; r < kRows; ++r) {
            const Words x0 = splat(x[r * pitch + j]), x1 = splat(x[r * pitch + j + 8]);
            UNROLLED for (int v = 0; v < 2; ++v) sums[r][v].add(x0, x1, w0[v], w1[v]);
          }
        }
        ahead += 64;
      } while ((x += 16) != x_end);
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats unit = (Floats)splat(x[r * pitch]);
        const Words term = splat(x[r * pitch + 1]);
        UNROLLED for (int v = 0; v < 2; ++v) {
          const int at = column + v * kLanes;
          Words sum = sums[r][v].total();
          if constexpr (Sums::kAddsTerms) sum -= term + load(weights.terms + at);
          const Floats product = __builtin_convertvector((Vector<int32_t>)sum, Floats);
          emit(row + r, at, product * unit * load(weights.units + at));
        }
      }
    }
  }
}

// The rows and columns of one task.
struct Task {
  int row, rows, column, end_column;

  Task(const Split& split, int task, int all_rows, int all_columns) {
    const int64_t block = task / split.parts, groups = ceil_div(all_rows, kRows);
    row = groups * block / split.blocks * kRows;
    rows = groups * (block + 1) / split.blocks * kRows - row;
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

// What the outputs are clamped to from below.
INLINE Floats lowest(const Step& step) { return splat(step.relu ? 0.f : -__builtin_inff()); }

}  // namespace
}  // namespace covidnets
