// Any convolution, as a product with one row for each output pixel's window.
#pragma once

#include "product.h"

namespace covidnets {
namespace {
namespace direct {

int depth_of(const Step& step) { return step.size * step.size * step.source.channels; }

int block_rows(const Step& step) { return tune(0, 48); }

Split split(const Step& step, int threads) {
  const int depth = depth_of(step), rows = block_rows(step);
  return split_product(step.target.height * step.target.width, step.target.channels, rows, threads,
                       size_t(kRows) * depth + size_t(rows) * row_words(depth));
}

// Copies one pixel of the convolution's input, which is the source after activation and pooling.
template <bool activation, bool pool>
INLINE void read_pixel(const Step& step, const Memory& memory, int y, int x, float* to) {
  const Tensor source = step.source;
  const float* from = pixel(memory, source, y << pool, x << pool);
  const float *scale = parameter<float>(memory, step.scale),
              *shift = parameter<float>(memory, step.shift);
  const size_t right = source.pitch, down = right * source.width;
  for (int group = 0; group < source.channels; group += kGroup) {
    UNROLLED for (int v = 0; v < kGroup / kLanes; ++v) {
      const int c = group + v * kLanes;
      auto at = [&](size_t offset) {
        const Floats value = load(from + offset + c);
        return activation ? max(value * load(scale + c) + load(shift + c), Floats{}) : value;
      };
      store(to + c, pool ? (at(0) + at(right) + (at(down) + at(down + right))) * 0.25f : at(0));
    }
  }
}

// The window of an output pixel: in place if the source has it as it is, or else built in `spare`.
INLINE const float* window(const Step& step, const Memory& memory, int y, int x, float* spare) {
  Tensor input = step.source;
  input.height >>= step.pool, input.width >>= step.pool;
  const int top = y * step.stride - step.padding, left = x * step.stride - step.padding;
  if (step.size == 1 && !step.activation && !step.pool && inside(input, top, left)) {
    return pixel(memory, input, top, left);
  }
  float* to = spare;
  for (y = top; y < top + step.size; ++y) {
    for (x = left; x < left + step.size; ++x, to += input.channels) {
      if (!inside(input, y, x)) {
        memset(to, 0, input.channels * sizeof(float));
      } else if (step.activation) {
        step.pool ? read_pixel<true, true>(step, memory, y, x, to)
                  : read_pixel<true, false>(step, memory, y, x, to);
      } else {
        step.pool ? read_pixel<false, true>(step, memory, y, x, to)
                  : read_pixel<false, false>(step, memory, y, x, to);
      }
    }
  }
  return spare;
}

NOINLINE void gather(const Step& step, const Memory& memory, const Task& task, uint32_t* rows) {
  const int depth = depth_of(step), width = step.target.width;
  int y = task.row / width, x = task.row % width;
  for (int row = 0; row < task.rows; row += kRows) {
    const float* windows[kRows];
    for (int r = 0; r < kRows; ++r) {
      windows[r] = window(step, memory, y, x, memory.scratch + r * depth);
      if (++x == width) x = 0, ++y;
    }
    quantise(windows, depth, rows + size_t(row) * row_words(depth), row_words(depth));
  }
}

template <bool residual>
NOINLINE void convolve(const Step& step, const Memory& memory, const Task& task,
                       const uint32_t* rows) {
  float* to = pixel(memory, step.target, 0, task.row);
  const float* added = pixel(memory, step.residual, 0, task.row);
  const float* bias = parameter<float>(memory, step.bias);
  const size_t pitch = step.target.pitch, added_pitch = step.residual.pitch;
  const Floats floor = lowest(step);
  multiply(
      rows, task.rows, Weights(step, memory, depth_of(step)), task.column, task.end_column,
      [=](int row, int column) {
        UNROLLED for (int r = 0; r < kRows; ++r)
            __builtin_prefetch(to + (row + r) * pitch + column);
      },
      [=](int row, int column, Floats value) {
        value += load(bias + column);
        if (residual) value += load(added + row * added_pitch + column);
        store(to + row * pitch + column, max(value, floor));
      });
}

void run(const Step& step, const Split& split, const Memory& memory, int first, int end) {
  auto* rows = reinterpret_cast<uint32_t*>(memory.scratch + kRows * depth_of(step));
  for (int index = first; index < end; ++index) {
    const Task task(split, index, step.target.height * step.target.width, step.target.channels);
    gather(step, memory, task, rows);
    (step.residual.channels ? convolve<true> : convolve<false>)(step, memory, task, rows);
  }
}

}  // namespace direct
}  // namespace
}  // namespace covidnets
