// Any convolution, as a product with one row for each output pixel's window.
#pragma once

#include "product.h"

namespace covidnets {
namespace {
namespace direct {

constexpr int kBlock = 64;  // pixels that share each pass over the weights; twice as many in 8 bits

int depth_of(const KernelCall& call) { return call.size * call.size * call.source.channels; }

// The scratch memory holds two fours of FP32 rows, then a block of quantised ones.
size_t spare_floats(const KernelCall& call) { return size_t(2 * kRows) * depth_of(call); }

Split split(const KernelCall& call, int threads) {
  return split_product(call.target.height * call.target.width, call.target.channels,
                       kBlock * 16 / call.bits, threads,
                       spare_floats(call) + row_offset<Int16>(kBlock, depth_of(call)));
}

// Reads a pixel of the source as the convolution sees it.
template <bool activation, bool pool>
struct Reader {
  const float *scale, *shift;
  size_t right, down;

  Reader(const KernelCall& call, const Memory& memory)
      : scale(parameter<float>(memory, call.scale)),
        shift(parameter<float>(memory, call.shift)),
        right(call.source.pitch),
        down(right * call.source.width) {}

  INLINE Floats operator()(const float* from, size_t c) const {
    auto at = [&](size_t offset) {
      const Floats value = load(from + offset + c);
      return activation ? max(value * load(scale + c) + load(shift + c), Floats{}) : value;
    };
    return pool ? (at(0) + at(right) + (at(down) + at(down + right))) * 0.25f : at(0);
  }
};

void copy_window(const KernelCall& call, const Memory& memory, int top, int left, float* to) {
  const size_t channels = call.source.channels;
  for (int y = top; y < top + call.size; ++y) {
    for (int x = left; x < left + call.size; ++x, to += channels) {
      if (inside(call.source, y, x)) {
        memcpy(to, pixel(memory, call.source, y, x), channels * sizeof(float));
      } else {
        memset(to, 0, channels * sizeof(float));
      }
    }
  }
}

// Only 1x1 convolutions have an activation or pooling.
template <class Format, bool activation, bool pool>
NOINLINE void gather(Format format, const KernelCall call, const Memory memory, const Task& task,
                     uint32_t* rows) {
  const int depth = depth_of(call), width = call.target.width, stride = call.stride << pool;
  const Reader<activation, pool> read(call, memory);
  int y = task.row / width, x = task.row % width;
  auto prepare = [&](int index, MeasuredRows& measured) {
    float* const spare = memory.scratch + size_t(index % 2) * kRows * depth;
    const float* from[kRows];
    UNROLLED for (int r = 0; r < kRows; ++r) {
      if (call.size == 1) {
        from[r] = pixel(memory, call.source, y * stride, x * stride);
      } else {
        from[r] = spare + r * depth;
        copy_window(call, memory, y * stride - call.padding, x * stride - call.padding,
                    spare + r * depth);
      }
      measured.rows[r] = activation || pool ? spare + r * depth : from[r];
      // Rows past the last pixel repeat earlier ones, and land in the buffer's spare room.
      if (++x == width) x = 0, y = min(y + 1, call.target.height - 1);
    }
    format.measure(measured, depth, [=](int r, size_t c) {
      // The pixel two fours ahead: the early layers' buffers outgrow the L2 cache.
      __builtin_prefetch(from[r] + c + 2 * kRows * read.right);
      const Floats value = read(from[r], c);
      if (activation || pool) store(spare + r * depth + c, value);
      return value;
    });
  };
  quantise_rows(format, task.rows / kRows, depth, prepare,
                [=](int index) { return rows + row_offset<Format>(index * kRows, depth); });
}

template <class Format>
void run_as(Format format, const KernelCall& call, const Split& split, const Memory& memory,
            int first, int end) {
  auto* rows = reinterpret_cast<uint32_t*>(memory.scratch + spare_floats(call));
  const auto gather_rows =
      call.activation ? (call.pool ? gather<Format, true, true> : gather<Format, true, false>)
                      : (call.pool ? gather<Format, false, true> : gather<Format, false, false>);
  for (int index = first; index < end; ++index) {
    const Task task(split, index, call.target.height * call.target.width, call.target.channels);
    gather_rows(format, call, memory, task, rows);
    auto corner = [&](const Tensor& tensor) {
      return tensor.channels ? pixel(memory, tensor, 0, task.row) + task.column : nullptr;
    };
    multiply<Format>(rows, task.rows, depth_of(call), parameter<uint32_t>(memory, call.weights),
                     task.column, task.end_column - task.column, call.relu,
                     {corner(call.target), size_t(call.target.pitch), corner(call.residual)});
  }
}

void run(const KernelCall& call, const Split& split, const Memory& memory, int first, int end) {
  call.bits == 8 ? run_as(Int8{call.zero}, call, split, memory, first, end)
                 : run_as(Int16{}, call, split, memory, first, end);
}

}  // namespace direct
}  // namespace
}  // namespace covidnets
