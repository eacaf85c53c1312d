// What the planner in Python hands to the kernels. The integer structs mirror cpu_network.py,
// which has checked every size and offset in them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace covidnets {

enum class Kind : int32_t { stem, direct, winograd, head };

// Channels-last floats in a slice's arena, with room for a whole number of groups of 4 pixels.
struct Tensor {
  int32_t offset, height, width, channels;
  int32_t pitch;  // floats from one pixel to the next
};

struct KernelCall {
  Kind kind;
  Tensor source, target, residual;  // a residual of no channels is none
  int32_t size, stride, padding, activation, pool, relu;
  int32_t bits, zero;  // of the product's integers, and `zero` of Int8
  // Byte offsets into the parameters. `scale` and `shift` are the activation's, except in the stem,
  // where they hold the taps' offsets and what centres a grey level.
  int32_t weights, bias, scale, shift;
};

// The memory that one thread sees while it works on one slice.
struct Memory {
  const std::byte* parameters;
  const uint8_t* canvas;
  float *arena, *scratch, *features, *maps;
};

// A call's output is cut into blocks of pixels, and each block into parts of its channels.
// A task is one part of one block. No result depends on the cuts.
struct Split {
  int blocks, parts;
  size_t scratch;  // floats for each thread
};

// The kernels, as compiled for one instruction set.
struct Variant {
  const char* name;
  Split (*split)(const KernelCall&, int threads);
  void (*run)(const KernelCall&, const Split&, const Memory&, int first_task, int end_task);
};

extern const Variant portable, dotprod, avx2, avx512;

}  // namespace covidnets
