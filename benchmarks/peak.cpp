// Arithmetic on registers alone, which no kernel can outrun. It returns its multiply-adds.
#include "sums.h"

using namespace covidnets;

#ifdef __aarch64__
#define KEEP(value) asm volatile("" : "+w"(value))
#else
#define KEEP(value) asm volatile("" : "+v"(value))
#endif

extern "C" double int16(int rounds) {
  PairSums sums[8] = {};
  Words x0 = {1}, x1 = {2}, w0 = {3}, w1 = {4};
  for (int round = 0; round < rounds; ++round) {
    UNROLLED for (PairSums& sum : sums) {
      KEEP(x0);
      KEEP(x1);
      sum.add(x0, x1, w0, w1);
    }
  }
  UNROLLED for (PairSums& sum : sums) {
    Words total = sum.total();
    KEEP(total);
  }
  return 8. * 4 * kLanes * rounds;
}
