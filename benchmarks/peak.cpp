// Arithmetic on registers alone, which no kernel can outrun. Both return their multiply-adds.
#include "simd.h"

using namespace covidnets;

#ifdef __aarch64__
#define KEEP(value) asm volatile("" : "+w"(value))
#else
#define KEEP(value) asm volatile("" : "+v"(value))
#endif

extern "C" double fp32(int rounds) {
  Floats sums[12] = {}, x = splat(1.f);
  for (int round = 0; round < rounds; ++round) {
    UNROLLED for (Floats& sum : sums) {
      KEEP(x);
      sum += x * x;
      KEEP(sum);
    }
  }
  return 12. * kLanes * rounds;
}

extern "C" double int16(int rounds) {
  Sums sums[8] = {};
  Words x0 = {1}, x1 = {2}, w0 = {3}, w1 = {4};
  for (int round = 0; round < rounds; ++round) {
    UNROLLED for (Sums& sum : sums) {
      KEEP(x0);
      KEEP(x1);
      sum.add(x0, x1, w0, w1);
    }
  }
  UNROLLED for (Sums& sum : sums) {
    Words total = sum.total();
    KEEP(total);
  }
  return 8. * 4 * kLanes * rounds;
}
