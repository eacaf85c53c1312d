// The pooled features and the class activation maps, in FP32 and as one task.
#pragma once

#include "direct.h"

namespace covidnets {
namespace {
namespace head {

Split split(const Step& step, int) { return {1, 1, size_t(step.source.channels)}; }

void run(const Step& step, const Split&, const Memory& memory, int, int) {
  const int channels = step.source.channels;
  const int pixels = step.source.height * step.source.width;
  const float* bias = parameter<float>(memory, step.bias);
  const direct::Reader<true, false> activated(step, memory);
  float *features = memory.features, *values = memory.scratch;
  memset(features, 0, channels * sizeof(float));
  for (int p = 0; p < pixels; ++p) {
    const float* from = pixel(memory, step.source, 0, p);
    for (int c = 0; c < channels; c += kLanes) {
      store(values + c, step.activation ? activated(from, c) : load(from + c));
      store(features + c, load(features + c) + load(values + c) * (1.f / pixels));
    }
    const float* weights = parameter<float>(memory, step.weights);
    for (int label = 0; label < step.target.channels; ++label, weights += channels) {
      Floats sums = {};
      for (int c = 0; c < channels; c += kLanes) sums += load(values + c) * load(weights + c);
      memory.maps[size_t(label) * pixels + p] = sum_lanes<float>({sums})[0] + bias[label];
    }
  }
}

}  // namespace head
}  // namespace
}  // namespace covidnets
