// 3x3 convolutions by Winograd's method, on tiles of 4x4 output pixels. In place of 144 products
// for each pair of channels, a tile takes 36 with stride 1 and 81 with stride 2.
//
// The transforms are FP32. Each of a tile's points is quantised on its own, since their sizes
// differ widely.
#pragma once

#include "product.h"

namespace covidnets {
namespace {
namespace winograd {

constexpr int kOut = 4;

// F(4, 3) at the points 0, +-a, +-1/a and infinity, which round less than the usual +-1 and +-2.
struct Stride1 {
  static constexpr int kStride = 1, kIn = 6;
  static constexpr int kBlock = 32;             // tiles that share each pass over the weights
  static constexpr float a = 0.65f, b = 1 / a;  // POINT in export/packing.py

  static INLINE void transform_input(const Floats (&d)[kIn], Floats* v) {
    const Floats even_a = d[4] - b * b * d[2], odd_a = d[3] - b * b * d[1];
    const Floats even_b = d[4] - a * a * d[2], odd_b = d[3] - a * a * d[1];
    v[0] = d[0] + d[4] - (a * a + b * b) * d[2];
    v[1] = even_a + a * odd_a, v[2] = even_a - a * odd_a;
    v[3] = even_b + b * odd_b, v[4] = even_b - b * odd_b;
    v[5] = d[1] + d[5] - (a * a + b * b) * d[3];
  }

  static INLINE void transform_output(const Floats (&m)[kIn], Floats* y) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2];
    const Floats even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = a * a * even_a + b * b * even_b;
    y[3] = m[5] + a * a * a * odd_a + b * b * b * odd_b;
  }
};

// The outer taps meet only even pixels, as F(4, 2): the same transforms without the point 0.
// The middle tap meets only odd pixels, which pass through as four more points.
struct Stride2 {
  static constexpr int kStride = 2, kIn = 9;
  static constexpr int kBlock = 32;

  static INLINE void transform_input(const Floats (&d)[kIn], Floats* v) {
    Stride1::transform_input({Floats{}, d[0], d[2], d[4], d[6], d[8]}, v + 3);
    UNROLLED for (int i = 0; i < kOut; ++i) v[i] = d[2 * i + 1];
  }

  static INLINE void transform_output(const Floats (&m)[kIn], Floats* y) {
    Stride1::transform_output({Floats{}, m[4], m[5], m[6], m[7], m[8]}, y);
    UNROLLED for (int i = 0; i < kOut; ++i) y[i] += m[i];
  }
};

template <class Method>
class Kernel {
  static constexpr int kIn = Method::kIn, kPoints = kIn * kIn;
  static constexpr int kFours = (kPoints + kRows - 1) / kRows;

  const KernelCall& call_;
  const int depth_ = call_.source.channels;
  const int across_ = ceil_div(call_.target.width, kOut);
  const int tiles_ = across_ * ceil_div(call_.target.height, kOut);
  // The odd pitches spread the points over the sets of the cache.
  const size_t point_pitch_ = depth_ + 16;
  const size_t rows_pitch_ = row_offset<Int16>(Method::kBlock, depth_) + 16;
  const size_t products_pitch_ = kPoints * kGroup + 16;
  // The scratch memory holds a pixel of zeros, then these.
  const size_t points_at_ = depth_;
  const size_t rows_at_ = points_at_ + kPoints * point_pitch_;
  const size_t products_at_ = rows_at_ + kFours * kRows * rows_pitch_;

  // Transforms a line of pixels, channel by channel. They may be the ones that it writes.
  static INLINE void transform_line(const float* const (&from)[kIn], int depth, float* to,
                                    size_t pitch) {
    for (int c = 0; c < depth; c += kLanes) {
      Floats d[kIn], v[kIn];
      UNROLLED for (int i = 0; i < kIn; ++i) d[i] = load(from[i] + c);
      Method::transform_input(d, v);
      UNROLLED for (int i = 0; i < kIn; ++i) store(to + i * pitch + c, v[i]);
    }
  }

  // Writes one quantised row for each point.
  NOINLINE void read_tile(const Memory& memory, int tile, uint32_t* rows) const {
    const int top = tile / across_ * kOut * Method::kStride - 1;
    const int left = tile % across_ * kOut * Method::kStride - 1;
    const int depth = depth_;
    const size_t pitch = point_pitch_;
    float* points = memory.scratch + points_at_;
    const float* from[kIn];
    for (int x = 0; x < kIn; ++x) {
      UNROLLED for (int y = 0; y < kIn; ++y) {
        const bool padding = !inside(call_.source, top + y, left + x);
        from[y] = padding ? memory.scratch : pixel(memory, call_.source, top + y, left + x);
      }
      transform_line(from, depth, points + x * pitch, kIn * pitch);
    }
    for (int y = 0; y < kIn; ++y) {
      UNROLLED for (int x = 0; x < kIn; ++x) from[x] = points + (y * kIn + x) * pitch;
      transform_line(from, depth, points + y * kIn * pitch, pitch);
    }
    const Int16 format{rows_pitch_};
    auto prepare = [=](int index, MeasuredRows& measured) {
      UNROLLED for (int r = 0; r < kRows; ++r) {
        measured.rows[r] = points + min(index * kRows + r, kPoints - 1) * pitch;
      }
      format.measure(measured, depth,
                     [measured](int r, size_t c) { return load(measured.rows[r] + c); });
    };
    quantise_rows(format, kFours, depth, prepare,
                  [&](int index) { return rows + index * kRows * rows_pitch_; });
  }

  // Turns a tile's products [point][kGroup] into its pixels' channels from `column` on.
  NOINLINE void write_tile(const Memory& memory, int tile, int column,
                           const float* products) const {
    const Tensor target = call_.target;
    const int top = tile / across_ * kOut, left = tile % across_ * kOut;
    const int height = target.height - top, width = target.width - left;
    const Floats floor = splat(call_.relu ? 0.f : -__builtin_inff());
    const float* bias = parameter<float>(memory, call_.bias) + column;
    float* to = pixel(memory, target, top, left) + column;
    for (int c = 0; c < kGroup; c += kLanes) {
      Floats m[kIn], halfway[kIn][kOut], out[kOut];
      UNROLLED for (int x = 0; x < kIn; ++x) {
        UNROLLED for (int y = 0; y < kIn; ++y) m[y] = load(products + (y * kIn + x) * kGroup + c);
        Method::transform_output(m, halfway[x]);
      }
      UNROLLED for (int y = 0; y < kOut; ++y) {
        UNROLLED for (int x = 0; x < kIn; ++x) m[x] = halfway[x][y];
        Method::transform_output(m, out);
        UNROLLED for (int x = 0; x < kOut; ++x) {
          if (y >= height || x >= width) break;
          store(to + (size_t(y) * target.width + x) * target.pitch + c,
                max(out[x] + load(bias + c), floor));
        }
      }
    }
  }

 public:
  explicit Kernel(const KernelCall& call) : call_(call) {}

  Split split(int threads) const {
    return split_product(tiles_, call_.target.channels, Method::kBlock, threads,
                         products_at_ + Method::kBlock * products_pitch_);
  }

  void run(const Split& split, const Memory& memory, int first, int end) const {
    const uint32_t* weights = parameter<uint32_t>(memory, call_.weights);
    auto* rows = reinterpret_cast<uint32_t*>(memory.scratch + rows_at_);
    float* products = memory.scratch + products_at_;
    memset(memory.scratch, 0, depth_ * sizeof(float));
    for (int index = first; index < end; ++index) {
      const Task task(split, index, tiles_, call_.target.channels);
      // Rows past the last tile keep whatever they held, and their products are dropped.
      const int tiles = min(task.rows, tiles_ - task.row);
      for (int t = 0; t < tiles; ++t)
        read_tile(memory, task.row + t, rows + row_offset<Int16>(t, depth_));
      for (int column = task.column; column < task.end_column; column += kGroup) {
        // The weights' columns run through kGroup channels, then the points, then the next
        // channels.
        for (int point = 0; point < kPoints; ++point) {
          multiply<Int16>(rows + point * rows_pitch_, task.rows, depth_, weights,
                          column * kPoints + point * kGroup, kGroup, false,
                          {products + point * kGroup, products_pitch_});
        }
        for (int t = 0; t < tiles; ++t) {
          write_tile(memory, task.row + t, column, products + t * products_pitch_);
        }
      }
    }
  }
};

Split split(const KernelCall& call, int threads) {
  return call.stride == 1 ? Kernel<Stride1>(call).split(threads)
                          : Kernel<Stride2>(call).split(threads);
}

void run(const KernelCall& call, const Split& split, const Memory& memory, int first, int end) {
  call.stride == 1 ? Kernel<Stride1>(call).run(split, memory, first, end)
                   : Kernel<Stride2>(call).run(split, memory, first, end);
}

}  // namespace winograd
}  // namespace
}  // namespace covidnets
