// Integer dot products in each instruction set. The sums are exact, so all of them agree.
#pragma once

#include "simd.h"

namespace covidnets {
namespace {

// The low halves of `low` and `high`, side by side in each word.
INLINE Words pair(Words low, Words high) {
#if LANES == 16
  return (Words)_mm512_mask_blend_epi16(0xaaaaaaaa, (Native)low, (Native)(high << 16));
#elif LANES == 8
  return (Words)_mm256_blend_epi16((Native)low, (Native)(high << 16), 0xaa);
#else
  return (low & 0xffff) | high << 16;
#endif
}

// `PairSums::add` adds x0 . w0 + x1 . w1 to each lane, where every operand is a pair of int16.
// Only the last form has a use for terms.
#if defined(__aarch64__)

struct PairSums {
  int32x4_t low, high;

  static INLINE Words row_terms(const Words*) { return Words{}; }
  static INLINE Words terms(Words, Words) { return Words{}; }
  INLINE void start(Words) { low = high = int32x4_t{}; }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    add((int16x8_t)x0, (int16x8_t)w0);
    add((int16x8_t)x1, (int16x8_t)w1);
  }
  INLINE void add(int16x8_t x, int16x8_t w) {
    low = vmlal_s16(low, vget_low_s16(x), vget_low_s16(w));
    high = vmlal_high_s16(high, x, w);
  }
  INLINE Words total() const { return vpaddq_u32((Words)low, (Words)high); }
};

#elif LANES == 16

struct PairSums {
  Ints first, second;  // two chains hide the instruction's latency

  static INLINE Words row_terms(const Words*) { return Words{}; }
  static INLINE Words terms(Words, Words) { return Words{}; }
  INLINE void start(Words) { first = second = Ints{}; }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    first = (Ints)_mm512_dpwssd_epi32((Native)first, (Native)x0, (Native)w0);
    second = (Ints)_mm512_dpwssd_epi32((Native)second, (Native)x1, (Native)w1);
  }
  INLINE Words total() const { return (Words)first + (Words)second; }
};

#else

INLINE Words dot(Words a, Words b) { return (Words)X86(madd_epi16)((Native)a, (Native)b); }

// Winograd's inner product: (x0 + w1) . (x1 + w0) is the wanted sum plus the terms x0 . x1 and
// w0 . w1, which belong to one row or one column and are taken off once. It is as many
// instructions as the plain form, but half as many of them queue for a multiplier.
struct PairSums {
  Words sum;

  // Of a group of 16 pairs, the first 8 are the x0 and the others the x1.
  static INLINE Words row_terms(const Words* pairs) {
    Words terms = {};
    UNROLLED for (int v = 0; v < 8 / kLanes; ++v) terms += dot(pairs[v], pairs[v + 8 / kLanes]);
    return terms;
  }
  static INLINE Words terms(Words row, Words negated_columns) { return negated_columns - row; }
  INLINE void start(Words terms) { sum = terms; }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    using Halves = Vector<uint16_t, 2 * kLanes>;
    sum += dot((Words)((Halves)x0 + (Halves)w1), (Words)((Halves)x1 + (Halves)w0));
    // Keeps the compiler from regrouping the sums, or from loading the weights again for each row.
    asm volatile("" : "+x"(sum) : "x"(w0), "x"(w1));
  }
  INLINE Words total() const { return sum; }
};

#endif

// `ByteSums::add` does the same where every operand is four bytes. Weights are signed. A row's term
// times the sum of a column takes off what the row's zero adds to their product.
//
// `bytes` narrows four rows of values from 0 to 255, and deals out their words in turn.
#if defined(__aarch64__)

// Arm multiplies bytes of one signedness only, so rows are stored 128 lower.
struct ByteSums {
  static INLINE Words bytes(const Ints (&rows)[4]) {
    auto halves = [&](int r) {
      return (uint8x16_t)vuzp1q_u16((uint16x8_t)rows[r], (uint16x8_t)rows[r + 1]);
    };
    return (Words)vuzp1q_u8(halves(0), halves(2)) ^ 0x80808080;
  }
  static INLINE uint32_t row_term(int zero) { return 128 - zero; }
  static INLINE Words terms(Words row, Words column_sums) { return row * column_sums; }
  INLINE void start(Words terms) { sum = (int32x4_t)terms; }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    add((int8x16_t)x0, (int8x16_t)w0);
    add((int8x16_t)x1, (int8x16_t)w1);
  }
  INLINE void add(int8x16_t x, int8x16_t w) {
#ifdef __ARM_FEATURE_DOTPROD
    sum = vdotq_s32(sum, w, x);
#else
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(w)), high = vmull_high_s8(x, w);
    sum += vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#endif
  }
  INLINE Words total() const { return (Words)sum; }

  int32x4_t sum;
};

#else

struct ByteSums {
  static INLINE Words bytes(const Ints (&rows)[4]) {
    auto halves = [&](int r) { return X86(packs_epi32)((Native)rows[r], (Native)rows[r + 1]); };
    return (Words)X86(packus_epi16)(halves(0), halves(2));
  }
  static INLINE uint32_t row_term(int zero) { return -zero; }
  static INLINE Words terms(Words row, Words column_sums) { return row * column_sums; }
  INLINE void start(Words terms) { first = (Ints)terms, second = Ints{}; }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    first = (Ints)added((Native)first, x0, w0);
    second = (Ints)added((Native)second, x1, w1);
  }
  static INLINE Native added(Native sum, Words x, Words w) {
#if LANES == 16
    return _mm512_dpbusd_epi32(sum, (Native)x, (Native)w);
#else
    // Widened, since the instruction that multiplies bytes here would saturate.
    using Halves = Vector<int16_t, 2 * kLanes>;
    const Words even = (Words)((Halves)(w << 8) >> 8), odd = (Words)((Halves)w >> 8);
    return (Native)((Words)sum + dot(x & 0xff00ff, even) + dot(x >> 8 & 0xff00ff, odd));
#endif
  }
  INLINE Words total() const { return (Words)first + (Words)second; }

  Ints first, second;
};

#endif

}  // namespace
}  // namespace covidnets
