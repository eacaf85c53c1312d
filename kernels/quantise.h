// Rows of FP32 activations to int16, four rows at a time.
//
// Each row is scaled to the Euclidean length kRowLength, and export/packing.py bounds each column
// of weights. By Cauchy-Schwarz their product then fits an int32, whatever the input.
#pragma once

#include "simd.h"

namespace covidnets {
namespace {

constexpr float kRowLength = 23000;  // ROW_LENGTH in export/packing.py
constexpr int kRows = 4;
constexpr int kGroup = 32;          // channels
constexpr int kPairs = kGroup / 2;  // word j of a group pairs channels j and j + kPairs

// Quantised rows are stored as [row / kRows][group][row % kRows][kPairs]. A row's first group is a
// header, which holds the value of one unit and the row's term for `Sums`.
INLINE size_t row_offset(int row, int depth) {
  return size_t(row / kRows * kRows) * (kPairs + depth / 2) + row % kRows * kPairs;
}

struct MeasuredRows {
  const float* rows[kRows];
  Vector<float, kRows> scales, units;

  // Takes the lengths of the rows, whose vectors come from `read(row, channel)`.
  template <class Read>
  INLINE void measure(int depth, Read read) {
    Floats squares[kRows], more[kRows];
    // The floor keeps the scale of an empty row finite.
    UNROLLED for (int r = 0; r < kRows; ++r) squares[r] = more[r] = splat(1e-30f);
    for (size_t c = 0; c < size_t(depth); c += 2 * kLanes) {
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats a = read(r, c), b = read(r, c + kLanes);
        squares[r] += a * a;
        more[r] += b * b;
      }
    }
    UNROLLED for (int r = 0; r < kRows; ++r) squares[r] += more[r];
    auto lengths = sum_lanes<float>(squares);
    UNROLLED for (int r = 0; r < kRows; ++r) lengths[r] = __builtin_sqrtf(lengths[r]);
    scales = kRowLength / lengths;
    units = lengths * (1 / kRowLength);
  }

  INLINE void measure(int depth) {
    measure(depth, [*this](int r, size_t c) { return load(rows[r] + c); });
  }

  // Writes the rows `pitch` words apart.
  INLINE void quantise(int depth, uint32_t* const header, size_t pitch) const {
    const MeasuredRows self = *this;
    Words terms[kRows];
    UNROLLED for (Words& term : terms) term = Words{};
    uint32_t* to = header;
    for (size_t c = 0; c < size_t(depth); c += kGroup) {
      to += kRows * kPairs;
      UNROLLED for (int r = 0; r < kRows; ++r) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of a float.
        auto rounded = [&](int at) {
          return (Words)(load(self.rows[r] + c + at) * self.scales[r] + 12582912.f);
        };
        Words pairs[kPairs / kLanes];
        UNROLLED for (int v = 0; v < kPairs / kLanes; ++v) {
          pairs[v] = pair(rounded(v * kLanes), rounded(v * kLanes + kPairs));
          store(to + r * pitch + v * kLanes, pairs[v]);
        }
        terms[r] += Sums::row_terms(pairs);
      }
    }
    const auto row_terms = sum_lanes<uint32_t>(terms);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      header[r * pitch] = ((Vector<uint32_t, kRows>)self.units)[r];
      header[r * pitch + 1] = row_terms[r];
    }
  }
};

// Quantises `count` fours of rows, which `prepare(index, measured)` finds and measures, to
// `place(index)`. Staying one ahead hides the wait for the square root and the division.
template <class Prepare, class Place>
INLINE void quantise_rows(int count, int depth, size_t pitch, Prepare prepare, Place place) {
  MeasuredRows measured[2];
  for (int index = 0; index <= count; ++index) {
    if (index < count) prepare(index, measured[index % 2]);
    if (index > 0) measured[(index - 1) % 2].quantise(depth, place(index - 1), pitch);
  }
}

}  // namespace
}  // namespace covidnets
