// The pooled features and the class activation maps, in FP32 and as one task.
#pragma once

#include "direct.h"

namespace covidnets {
namespace {
namespace head {

Split split(const KernelCall& call, int) { return {1, 1, size_t(call.source.channels)}; }

void run(const KernelCall& call, const Split&, const Memory& memory, int, int) {
  const int channels = call.source.channels;
  const int pixels = call.source.height * call.source.width;
  const float* bias = parameter<float>(memory, call.bias);
  const direct::Reader<true, false> activated(call, memory);
  float *features = memory.features, *values = memory.scratch;
  memset(features, 0, channels * sizeof(float));
  for (int p = 0; p < pixels; ++p) {
    const float* from = pixel(memory, call.source, 0, p);
    for (int c = 0; c < channels; c += kLanes) {
      store(values + c, call.activation ? activated(from, c) : load(from + c));
      store(features + c, load(features + c) + load(values + c) * (1.f / pixels));
    }
    const float* weights = parameter<float>(memory, call.weights);
    for (int label = 0; label < call.target.channels; ++label, weights += channels) {
      Floats sums = {};
      for (int c = 0; c < channels; c += kLanes) sums += load(values + c) * load(weights + c);
      memory.maps[size_t(label) * pixels + p] = merge_lanes<float>({sums}, kAdd)[0] + bias[label];
    }
  }
}

}  // namespace head
}  // namespace
}  // namespace covidnets
