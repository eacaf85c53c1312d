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
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;  // sums that may wrap, pairs of int16, or fours of bytes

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

#if defined(__aarch64__)
INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats evens(Floats a, Floats b) { return vuzp1q_f32(a, b); }
INLINE Floats odds(Floats a, Floats b) { return vuzp2q_f32(a, b); }
#else
#if LANES == 16
#define X86(name) _mm512_##name
using Native = __m512i;
#elif LANES == 8
#define X86(name) _mm256_##name
using Native = __m256i;
#else
#define X86(name) _mm_##name
using Native = __m128i;
#endif
INLINE Floats max(Floats a, Floats b) { return X86(max_ps)(a, b); }
// Within each four lanes.
INLINE Floats evens(Floats a, Floats b) { return X86(shuffle_ps)(a, b, 0x88); }
INLINE Floats odds(Floats a, Floats b) { return X86(shuffle_ps)(a, b, 0xdd); }
#endif

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };

// For each of four vectors, its lanes merged into one value.
template <class T, class Merge>
INLINE Vector<T, 4> merge_lanes(const Vector<T> (&vectors)[4], Merge merge) {
  auto fold = [=](Vector<T> a, Vector<T> b) {
    return merge((Vector<T>)evens((Floats)a, (Floats)b), (Vector<T>)odds((Floats)a, (Floats)b));
  };
  const Vector<T> v = fold(fold(vectors[0], vectors[1]), fold(vectors[2], vectors[3]));
  Vector<T, 4> merged = {v[0], v[1], v[2], v[3]};
  UNROLLED for (int j = 4; j < kLanes; j += 4) {
    merged = merge(merged, Vector<T, 4>{v[j], v[j + 1], v[j + 2], v[j + 3]});
  }
  return merged;
}

}  // namespace
}  // namespace covidnets
