// From the uint8 canvas to the first pooled activations. The convolution's own output is four
// times as large, so only its last three rows ever exist. A task is one pooled row.
#pragma once

#include "product.h"

namespace covidnets {
namespace {
namespace stem {

constexpr int kSide = 8, kDepth = kSide * kSide;  // the weights are padded to this square
constexpr int kBlock = 32;                        // pixels that are multiplied together

struct Layout {
  int height, width;  // of the convolution's output
  size_t line_pitch, row_pitch;
  size_t windows, rows, convolved, lines, end;

  explicit Layout(const KernelCall& call) {
    height = (call.source.height + 2 * call.padding - call.size) / call.stride + 1;
    width = (call.source.width + 2 * call.padding - call.size) / call.stride + 1;
    line_pitch = call.source.width + 2 * call.padding + kRows * call.stride + kSide;
    row_pitch = size_t(width + kRows) * call.target.channels;
    windows = 0;
    rows = windows + 2 * kRows * kDepth;
    convolved = rows + row_offset<Int16>(kBlock, kDepth);
    lines = convolved + 3 * row_pitch;
    end = lines + kSide * line_pitch;
  }
};

Split split(const KernelCall& call, int) { return {call.target.height, 1, Layout(call).end}; }

// The centred, zero-padded lines of the canvas that lie under one row of the convolution.
void read_lines(const KernelCall& call, const Memory& memory, const Layout& layout, int top) {
  float* line = memory.scratch + layout.lines;
  const float shift = *parameter<float>(memory, call.shift);
  const int width = call.source.width, padding = call.padding;
  memset(line, 0, kSide * layout.line_pitch * sizeof(float));
  for (int y = top; y < top + call.size; ++y, line += layout.line_pitch) {
    if (!inside(call.source, y, 0)) continue;
    const uint8_t* __restrict grey = memory.canvas + size_t(y) * width;
    for (int x = 0; x < width; ++x) line[padding + x] = grey[x] + shift;
  }
}

// The bias holds an offset for every tap, which those that fall on the padding must give back.
void mend_border(const KernelCall& call, const Memory& memory, int top, int left, float* to) {
  const int channels = call.target.channels;
  const float* offsets = parameter<float>(memory, call.scale);
  for (int y = top; y < top + call.size; ++y) {
    for (int x = left; x < left + call.size; ++x, offsets += channels) {
      if (inside(call.source, y, x)) continue;
      for (int c = 0; c < channels; c += kLanes) store(to + c, load(to + c) - load(offsets + c));
    }
  }
}

template <class Format>
NOINLINE void convolve_row(Format format, const KernelCall& call, const Memory& memory,
                           const Layout& layout, int y, float* to) {
  const int top = y * call.stride - call.padding, channels = call.target.channels;
  read_lines(call, memory, layout, top);
  float *windows = memory.scratch + layout.windows, *lines = memory.scratch + layout.lines;
  auto* rows = reinterpret_cast<uint32_t*>(memory.scratch + layout.rows);
  const size_t line_pitch = layout.line_pitch, stride = call.stride;
  for (int first = 0; first < layout.width; first += kBlock) {
    auto prepare = [=](int index, MeasuredRows& measured) {
      const float* from = lines + (first + index * kRows) * stride;
      UNROLLED for (int r = 0; r < kRows; ++r) {
        float* window = windows + (index % 2 * kRows + r) * kDepth;
        UNROLLED for (int line = 0; line < kSide; ++line) {
          copy<kSide>(from + r * stride + line * line_pitch, window + line * kSide);
        }
        measured.rows[r] = window;
      }
      // Grey levels are small whole numbers already.
      measured.scales = measured.units = Vector<float, kRows>{1, 1, 1, 1};
    };
    const int fours = ceil_div(min(kBlock, layout.width - first), kRows);
    quantise_rows(format, fours, kDepth, prepare,
                  [=](int index) { return rows + row_offset<Format>(index * kRows, kDepth); });
    multiply<Format>(rows, fours * kRows, kDepth, parameter<uint32_t>(memory, call.weights), 0,
                     channels, false, {to + size_t(first) * channels, size_t(channels)});
  }
  for (int x = 0; x < layout.width; ++x) {
    const int left = x * call.stride - call.padding, last = call.size - 1;
    if (inside(call.source, top, left) && inside(call.source, top + last, left + last)) continue;
    mend_border(call, memory, top, left, to + size_t(x) * channels);
  }
}

void run(const KernelCall& call, const Split&, const Memory& memory, int first, int end) {
  const Layout layout(call);
  const size_t channels = call.target.channels;
  // Repeating the edge leaves a maximum as it is.
  auto clamped = [](int i, int count) { return max(0, min(i, count - 1)); };
  auto convolved = [&](int y) {
    return memory.scratch + layout.convolved + clamped(y, layout.height) % 3 * layout.row_pitch;
  };
  for (int y = first, next = max(0, 2 * first - 1); y < end; ++y) {
    for (; next < min(2 * y + 2, layout.height); ++next) {
      call.bits == 8 ? convolve_row(Int8{call.zero}, call, memory, layout, next, convolved(next))
                     : convolve_row(Int16{}, call, memory, layout, next, convolved(next));
    }
    const float *above = convolved(2 * y - 1), *level = convolved(2 * y),
                *below = convolved(2 * y + 1);
    for (int x = 0; x < call.target.width; ++x) {
      float* to = pixel(memory, call.target, y, x);
      const size_t left = clamped(2 * x - 1, layout.width) * channels, middle = 2 * x * channels,
                   right = clamped(2 * x + 1, layout.width) * channels;
      for (size_t c = 0; c < channels; c += kLanes) {
        auto across = [&](const float* row) {
          return max(max(load(row + left + c), load(row + middle + c)), load(row + right + c));
        };
        // The ReLU commutes with the maximum.
        const Floats pooled = max(max(across(above), across(level)), across(below));
        store(to + c, max(pooled, Floats{}));
      }
    }
  }
}

}  // namespace stem
}  // namespace
}  // namespace covidnets
