// 3x3 convolutions with stride 1, by Winograd's F(4x4, 3x3): 36 products give 16 pixels.
//
// The transforms are FP32. Each of a tile's 36 points is quantised on its own, since their sizes
// differ widely. The points 0, +-a, +-1/a and infinity round less than half as badly as the usual
// 0, +-1 and +-2.
#pragma once

#include "product.h"

namespace covidnets {
namespace {
namespace winograd {

constexpr float a = 0.65f, b = 1 / a;  // POINT in export/packing.py
constexpr int kOut = 4, kIn = 6, kPoints = kIn * kIn;
constexpr int kBlock = 32;  // tiles that share each pass over the weights

INLINE void transform_input(const Floats (&d)[kIn], Floats (&v)[kIn]) {
  const Floats even_a = d[4] - b * b * d[2], odd_a = d[3] - b * b * d[1];
  const Floats even_b = d[4] - a * a * d[2], odd_b = d[3] - a * a * d[1];
  v[0] = d[0] + d[4] - (a * a + b * b) * d[2];
  v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
  v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
  v[5] = d[1] + d[5] - (a * a + b * b) * d[3];
}

INLINE void transform_output(const Floats (&m)[kIn], Floats (&y)[kOut]) {
  const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2];
  const Floats even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b;
  y[1] = a * odd_a + b * odd_b;
  y[2] = a * a * even_a + b * b * even_b;
  y[3] = m[5] + a * a * a * odd_a + b * b * b * odd_b;
}

// A thread's scratch memory. The odd pitches spread the points over the sets of the cache.
struct Layout {
  int tiles_across, tiles;
  size_t point_pitch, rows_pitch, products_pitch;
  size_t zeros, points, rows, products, end;

  explicit Layout(const Step& step) {
    const int depth = step.source.channels;
    tiles_across = ceil_div(step.target.width, kOut);
    tiles = tiles_across * ceil_div(step.target.height, kOut);
    point_pitch = depth + 16;
    rows_pitch = row_offset(kBlock, depth) + 16;
    products_pitch = kPoints * kGroup + 16;
    zeros = 0;
    points = zeros + depth;
    rows = points + kPoints * point_pitch;
    products = rows + kPoints * rows_pitch;
    end = products + kBlock * products_pitch;
  }
};

Split split(const Step& step, int threads) {
  const Layout layout(step);
  return split_product(layout.tiles, step.target.channels, kBlock, threads, layout.end);
}

// Transforms six pixels, channel by channel. They may be the ones that it writes.
INLINE void transform_pixels(const float* const (&from)[kIn], int depth, float* to, size_t pitch) {
  for (int c = 0; c < depth; c += kLanes) {
    Floats d[kIn], v[kIn];
    UNROLLED for (int i = 0; i < kIn; ++i) d[i] = load(from[i] + c);
    transform_input(d, v);
    UNROLLED for (int i = 0; i < kIn; ++i) store(to + i * pitch + c, v[i]);
  }
}

NOINLINE void read_tile(const Step& step, const Memory& memory, const Layout& layout, int tile,
                        uint32_t* rows) {
  const int depth = step.source.channels;
  const int top = tile / layout.tiles_across * kOut - 1,
            left = tile % layout.tiles_across * kOut - 1;
  const size_t pitch = layout.point_pitch;
  float* points = memory.scratch + layout.points;
  const float* from[kIn];
  for (int x = 0; x < kIn; ++x) {
    UNROLLED for (int y = 0; y < kIn; ++y) {
      from[y] = inside(step.source, top + y, left + x)
                    ? pixel(memory, step.source, top + y, left + x)
                    : memory.scratch + layout.zeros;
    }
    transform_pixels(from, depth, points + x * pitch, kIn * pitch);
  }
  for (int y = 0; y < kIn; ++y) {
    UNROLLED for (int x = 0; x < kIn; ++x) from[x] = points + (y * kIn + x) * pitch;
    transform_pixels(from, depth, points + y * kIn * pitch, pitch);
  }
  auto prepare = [=](int index, MeasuredRows& measured) {
    UNROLLED for (int r = 0; r < kRows; ++r) measured.rows[r] =
        points + (index * kRows + r) * pitch;
    measured.measure(depth);
  };
  quantise_rows(kPoints / kRows, depth, layout.rows_pitch, prepare,
                [&](int index) { return rows + index * kRows * layout.rows_pitch; });
}

// Turns a tile's products [point][kGroup] into its pixels' channels from `column` on.
NOINLINE void write_tile(const Step& step, const Memory& memory, const Layout& layout, int tile,
                         int column, const float* products) {
  const Tensor target = step.target;
  const int top = tile / layout.tiles_across * kOut, left = tile % layout.tiles_across * kOut;
  const int height = target.height - top, width = target.width - left;
  const Floats floor = splat(step.relu ? 0.f : -__builtin_inff());
  const float* bias = parameter<float>(memory, step.bias) + column;
  float* to = pixel(memory, target, top, left) + column;
  for (int c = 0; c < kGroup; c += kLanes) {
    Floats m[kIn], halfway[kIn][kOut], out[kOut];
    UNROLLED for (int x = 0; x < kIn; ++x) {
      UNROLLED for (int y = 0; y < kIn; ++y) m[y] = load(products + (y * kIn + x) * kGroup + c);
      transform_output(m, halfway[x]);
    }
    UNROLLED for (int y = 0; y < kOut; ++y) {
      UNROLLED for (int x = 0; x < kIn; ++x) m[x] = halfway[x][y];
      transform_output(m, out);
      UNROLLED for (int x = 0; x < kOut; ++x) {
        if (y >= height || x >= width) break;
        store(to + (size_t(y) * target.width + x) * target.pitch + c,
              max(out[x] + load(bias + c), floor));
      }
    }
  }
}

void run(const Step& step, const Split& split, const Memory& memory, int first, int end) {
  const Layout layout(step);
  const int depth = step.source.channels;
  const uint32_t* weights = parameter<uint32_t>(memory, step.weights);
  auto* rows = reinterpret_cast<uint32_t*>(memory.scratch + layout.rows);
  float* products = memory.scratch + layout.products;
  memset(memory.scratch + layout.zeros, 0, depth * sizeof(float));
  for (int index = first; index < end; ++index) {
    const Task task(split, index, layout.tiles, step.target.channels);
    // Rows past the last tile keep whatever they held, and their products are dropped.
    const int tiles = min(task.rows, layout.tiles - task.row);
    for (int t = 0; t < tiles; ++t) {
      read_tile(step, memory, layout, task.row + t, rows + row_offset(t, depth));
    }
    for (int column = task.column; column < task.end_column; column += kGroup) {
      // The weights' columns run through kGroup channels, then the points, then the other channels.
      for (int point = 0; point < kPoints; ++point) {
        multiply(rows + point * layout.rows_pitch, task.rows, depth, weights,
                 column * kPoints + point * kGroup, kGroup, false,
                 {products + point * kGroup, layout.products_pitch});
      }
      for (int t = 0; t < tiles; ++t) {
        write_tile(step, memory, layout, task.row + t, column,
                   products + t * layout.products_pitch);
      }
    }
  }
}

}  // namespace winograd
}  // namespace
}  // namespace covidnets
