// Rows of FP32 activations to integers, four rows at a time, each with a scale of its own.
//
// Quantised rows are stored as [row / kRows][group][kRows * kWords], and `word` says where each
// row's words lie in that. The first group is a header, in which a row has two words: the value of
// one unit, and its term for `Sums`.
#pragma once

#include "sums.h"

namespace covidnets {
namespace {

constexpr int kRows = 4;
constexpr int kGroup = 32;  // channels

struct MeasuredRows {
  const float* rows[kRows];
  Vector<float, kRows> scales, units;
};

// Folds each row's vectors, which come from `read(row, channel)`, into one.
template <class Read, class Fold, class Merge>
INLINE Vector<float, kRows> fold_rows(int depth, Read read, Fold fold, Merge merge) {
  Floats even[kRows], odd[kRows];
  // The floor keeps the scale of an empty row finite.
  UNROLLED for (int r = 0; r < kRows; ++r) even[r] = odd[r] = splat(1e-30f);
  for (size_t c = 0; c < size_t(depth); c += 2 * kLanes) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      even[r] = fold(even[r], read(r, c));
      odd[r] = fold(odd[r], read(r, c + kLanes));
    }
  }
  UNROLLED for (int r = 0; r < kRows; ++r) even[r] = merge(even[r], odd[r]);
  return merge_lanes<float>(even, merge);
}

// Each row is scaled to the Euclidean length kRowLength, and export/packing.py bounds each column
// of weights. By Cauchy-Schwarz their product then fits an int32, whatever the input.
struct Int16 {
  using Sums = PairSums;
  static constexpr float kRowLength = 23000;  // ROW_LENGTH in export/packing.py
  static constexpr int kWords = kGroup / 2;   // word j pairs channels j and j + kWords
  static constexpr bool kSharedTerm = false;

  // The two words that a row multiplies in turn `j`.
  static constexpr int word(int row, int j, int second) { return row * kWords + j + 8 * second; }

  template <class Read>
  INLINE void measure(MeasuredRows& measured, int depth, Read read) const {
    auto lengths =
        fold_rows(depth, read, [](Floats sum, Floats value) { return sum + value * value; }, kAdd);
    UNROLLED for (int r = 0; r < kRows; ++r) lengths[r] = __builtin_sqrtf(lengths[r]);
    measured.scales = kRowLength / lengths;
    measured.units = lengths * (1 / kRowLength);
  }

  INLINE void quantise(const MeasuredRows measured, int depth, uint32_t* const header) const {
    Words terms[kRows];
    UNROLLED for (Words& term : terms) term = Words{};
    uint32_t* to = header;
    for (size_t c = 0; c < size_t(depth); c += kGroup) {
      to += kRows * kWords;
      UNROLLED for (int r = 0; r < kRows; ++r) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits of a float.
        auto rounded = [&](int at) {
          return (Words)(load(measured.rows[r] + c + at) * measured.scales[r] + 12582912.f);
        };
        Words pairs[kWords / kLanes];
        UNROLLED for (int v = 0; v < kWords / kLanes; ++v) {
          pairs[v] = pair(rounded(v * kLanes), rounded(v * kLanes + kWords));
          store(to + r * pitch + v * kLanes, pairs[v]);
        }
        terms[r] += Sums::row_terms(pairs);
      }
    }
    const auto row_terms = merge_lanes<uint32_t>(terms, kAdd);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      header[r * pitch] = ((Vector<uint32_t, kRows>)measured.units)[r];
      header[r * pitch + 1] = row_terms[r];
    }
  }

  size_t pitch = kWords;  // from one of the four rows to the next
};

// Each row is scaled so that its largest value is the largest byte, and nothing is clipped.
struct Int8 {
  using Sums = ByteSums;
  static constexpr int kWords = kGroup / 4;  // word j holds channels 4 j to 4 j + 3
  static constexpr bool kSharedTerm = true;  // only the first row's is written

  static constexpr int word(int row, int j, int second) { return (2 * j + second) * kRows + row; }

  template <class Read>
  INLINE void measure(MeasuredRows& measured, int depth, Read read) const {
    auto larger = [](Floats most, Floats value) {
      return max(most, (Floats)((Words)value & ~0u / 2));
    };
    const auto largest = fold_rows(depth, read, larger, kMax);
    measured.scales = float(255 - zero) / largest;
    measured.units = largest * (1.f / (255 - zero));
  }

  INLINE void quantise(const MeasuredRows measured, int depth, uint32_t* const header) const {
    const float offset = zero + 0.5f;
    for (size_t c = 0; c < size_t(depth); c += kLanes) {
      Ints rounded[kRows];
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Floats scaled = load(measured.rows[r] + c) * measured.scales[r] + offset;
        rounded[r] = __builtin_convertvector(scaled, Ints);
      }
      store(header + kRows * kWords + c, Sums::bytes(rounded));
    }
    memcpy(header, &measured.units, sizeof measured.units);
    header[word(0, 1, 0)] = Sums::row_term(zero);
  }

  int zero;  // the byte that stands for 0: it is 0 itself where no value is negative
};

template <class Format>
INLINE size_t row_offset(int row, int depth) {
  return size_t(row / kRows * kRows) * (1 + depth / kGroup) * Format::kWords +
         Format::word(row % kRows, 0, 0);
}

// Quantises `count` fours of rows, which `prepare(index, measured)` finds and measures, to
// `place(index)`. Staying one ahead hides the wait for the scales.
template <class Format, class Prepare, class Place>
INLINE void quantise_rows(Format format, int count, int depth, Prepare prepare, Place place) {
  MeasuredRows measured[2];
  for (int index = 0; index <= count; ++index) {
    if (index < count) prepare(index, measured[index % 2]);
    if (index > 0) format.quantise(measured[(index - 1) % 2], depth, place(index - 1));
  }
}

}  // namespace
}  // namespace covidnets
