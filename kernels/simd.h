// Vectors of LANES floats, and the few operations that differ between instruction sets.
//
// Everything in the kernels has internal linkage and uses no standard templates. Otherwise the
// linker could hand one variant's copy of a function to a processor that cannot run it.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(EMULATE_AVX512)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#elif defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The fused kernels need an x86-64 or 64-bit Arm processor."
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace covidnets {
namespace {

constexpr int kLanes = LANES;

template <class T, int lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * lanes)));
};
template <class T, int lanes = kLanes>
using Vector = typename VectorOf<T, lanes>::Type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;  // sums that may wrap, or pairs of int16

template <class T>
INLINE Vector<T> load(const T* from) {
  Vector<T> value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(T* to, Vector<T> value) {
  memcpy(to, &value, sizeof value);
}

// Through a vector, since a plain memcpy moves narrower pieces, which stall the loads behind them.
template <int count>
INLINE void copy(const float* from, float* to) {
  typedef float Run __attribute__((vector_size(4 * count), aligned(4)));
  *reinterpret_cast<Run*>(to) = *reinterpret_cast<const Run*>(from);
}

template <class T>
INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};
}

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Hides how a pointer moves, or the compiler spends a register on every offset from it.
template <class T>
INLINE void hide(T*& pointer) {
  asm("" : "+r"(pointer));
}

// The low halves of `low` and `high`, side by side in each word.
INLINE Words pair(Words low, Words high) {
#if LANES == 8
  return (Words)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
#else
  return (low & 0xffff) | high << 16;
#endif
}

// `Sums::add` adds x0 . w0 + x1 . w1 to each lane, where every operand is a pair of int16.
// Only the last form has a use for terms.
#if defined(__aarch64__)

INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }

struct Sums {
  int32x4_t low, high;

  static INLINE Words row_terms(const Words*) { return Words{}; }
  INLINE void start(Words, Words) { low = high = int32x4_t{}; }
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

INLINE Floats max(Floats a, Floats b) { return (Floats)_mm512_max_ps((__m512)a, (__m512)b); }

struct Sums {
  __m512i first, second;  // two chains hide the instruction's latency

  static INLINE Words row_terms(const Words*) { return Words{}; }
  INLINE void start(Words, Words) { first = second = __m512i{}; }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    first = _mm512_dpwssd_epi32(first, (__m512i)x0, (__m512i)w0);
    second = _mm512_dpwssd_epi32(second, (__m512i)x1, (__m512i)w1);
  }
  INLINE Words total() const { return (Words)first + (Words)second; }
};

#else

#if LANES == 8
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Words dot(Words a, Words b) { return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
INLINE Floats max(Floats a, Floats b) { return _mm_max_ps(a, b); }
INLINE Words dot(Words a, Words b) { return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b); }
#endif

// Winograd's inner product: (x0 + w1) . (x1 + w0) is the wanted sum plus the terms x0 . x1 and
// w0 . w1, which belong to one row or one column and are taken off once. It is as many
// instructions as the plain form, but half as many of them queue for a multiplier.
struct Sums {
  Words sum;

  // Of a group of 16 pairs, the first 8 are the x0 and the others the x1.
  static INLINE Words row_terms(const Words* pairs) {
    Words terms = {};
    UNROLLED for (int v = 0; v < 8 / kLanes; ++v) terms += dot(pairs[v], pairs[v + 8 / kLanes]);
    return terms;
  }
  INLINE void start(Words row_term, Words negated_column_terms) {
    sum = negated_column_terms - row_term;
  }
  INLINE void add(Words x0, Words x1, Words w0, Words w1) {
    using Halves = Vector<uint16_t, 2 * kLanes>;
    sum += dot((Words)((Halves)x0 + (Halves)w1), (Words)((Halves)x1 + (Halves)w0));
    // Keeps the compiler from regrouping the sums, or from loading the weights again for each row.
    asm volatile("" : "+x"(sum) : "x"(w0), "x"(w1));
  }
  INLINE Words total() const { return sum; }
};

#endif

// The sums of the lanes of four vectors.
template <class T>
INLINE Vector<T, 4> sum_lanes(const Vector<T> (&vectors)[4]) {
  Vector<T, 4> sums[4];
  UNROLLED for (int i = 0; i < 4; ++i) {
    const Vector<T> v = vectors[i];
    sums[i] = Vector<T, 4>{v[0], v[1], v[2], v[3]};
    UNROLLED for (int j = 4; j < kLanes; j += 4) {
      sums[i] += Vector<T, 4>{v[j], v[j + 1], v[j + 2], v[j + 3]};
    }
  }
  auto fold = [](auto a, auto b) {
    return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
  };
  return fold(fold(sums[0], sums[1]), fold(sums[2], sums[3]));
}

}  // namespace
}  // namespace covidnets
