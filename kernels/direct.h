// Any convolution, as a product with one row for each output pixel's window.
#pragma once

#include "product.h"

namespace covidnets {
namespace {
namespace direct {

constexpr int kBlock = 64;  // pixels that share each pass over the weights

int depth_of(const Step& step) { return step.size * step.size * step.source.channels; }

// The scratch memory holds two fours of FP32 rows, then a block of quantised ones.
size_t spare_floats(const Step& step) { return size_t(2 * kRows) * depth_of(step); }

Split split(const Step& step, int threads) {
  return split_product(step.target.height * step.target.width, step.target.channels, kBlock,
                       threads, spare_floats(step) + row_offset(kBlock, depth_of(step)));
}

// Reads a pixel of the source as the convolution sees it.
template <bool activation, bool pool>
struct Reader {
  const float *scale, *shift;
  size_t right, down;

  Reader(const Step& step, const Memory& memory)
      : scale(parameter<float>(memory, step.scale)),
        shift(parameter<float>(memory, step.shift)),
        right(step.source.pitch),
        down(right * step.source.width) {}

  INLINE Floats operator()(const float* from, size_t c) const {
    auto at = [&](size_t offset) {
      const Floats value = load(from + offset + c);
      return activation ? max(value * load(scale + c) + load(shift + c), Floats{}) : value;
    };
    return pool ? (at(0) + at(right) + (at(down) + at(down + right))) * 0.25f : at(0);
  }
};

void copy_window(const Step& step, const Memory& memory, int top, int left, float* to) {
  const size_t channels = step.source.channels;
  for (int y = top; y < top + step.size; ++y) {
    for (int x = left; x < left + step.size; ++x, to += channels) {
      if (inside(step.source, y, x)) {
        memcpy(to, pixel(memory, step.source, y, x), channels * sizeof(float));
      } else {
        memset(to, 0, channels * sizeof(float));
      }
    }
  }
}

// Only 1x1 convolutions have an activation or pooling.
template <bool activation, bool pool>
NOINLINE void gather(const Step step, const Memory memory, const Task& task, uint32_t* rows) {
  const int depth = depth_of(step), width = step.target.width, stride = step.stride << pool;
  const Reader<activation, pool> read(step, memory);
  int y = task.row / width, x = task.row % width;
  auto prepare = [&](int index, MeasuredRows& measured) {
    float* const spare = memory.scratch + size_t(index % 2) * kRows * depth;
    const float* from[kRows];
    UNROLLED for (int r = 0; r < kRows; ++r) {
      if (step.size == 1) {
        from[r] = pixel(memory, step.source, y * stride, x * stride);
      } else {
        from[r] = spare + r * depth;
        copy_window(step, memory, y * stride - step.padding, x * stride - step.padding,
                    spare + r * depth);
      }
      measured.rows[r] = activation || pool ? spare + r * depth : from[r];
      // Rows past the last pixel repeat earlier ones, and land in the buffer's spare room.
      if (++x == width) x = 0, y = min(y + 1, step.target.height - 1);
    }
    measured.measure(depth, [=](int r, size_t c) {
      const Floats value = read(from[r], c);
      if (activation || pool) store(spare + r * depth + c, value);
      return value;
    });
  };
  quantise_rows(task.rows / kRows, depth, kPairs, prepare,
                [=](int index) { return rows + row_offset(index * kRows, depth); });
}

void run(const Step& step, const Split& split, const Memory& memory, int first, int end) {
  auto* rows = reinterpret_cast<uint32_t*>(memory.scratch + spare_floats(step));
  const auto gather_rows = step.activation
                               ? (step.pool ? gather<true, true> : gather<true, false>)
                               : (step.pool ? gather<false, true> : gather<false, false>);
  for (int index = first; index < end; ++index) {
    const Task task(split, index, step.target.height * step.target.width, step.target.channels);
    gather_rows(step, memory, task, rows);
    auto corner = [&](const Tensor& tensor) {
      return tensor.channels ? pixel(memory, tensor, 0, task.row) + task.column : nullptr;
    };
    multiply(rows, task.rows, depth_of(step), parameter<uint32_t>(memory, step.weights),
             task.column, task.end_column - task.column, step.relu,
             {corner(step.target), size_t(step.target.pitch), corner(step.residual)});
  }
}

}  // namespace direct
}  // namespace
}  // namespace covidnets
