// What the formats with a scale for each row have in common.
#pragma once

#include "cpu/kernels/step.h"

namespace fd::cpu::FD_ISA {

// NaN if the row holds one, so that its scale passes it on to attention.
inline float absmax(const float* row, int count) {
  Ints largest{};  // sizes order as their bits do, with NaN last
  for_vectors(count, [&](int i) {
    const Ints size = load<Ints>(row + i) & 0x7fffffff;
    largest = size > largest ? size : largest;
  });
  return reduce(Floats(largest), [](Floats a, Floats b) { return Ints(a) > Ints(b) ? a : b; });
}

inline float largest_of(FdDtype dtype) {
  float largest = 0;
  with_float_format(dtype, [&](auto format) { largest = format.kLargest; });
  return largest;
}

// The least value of `dtype` that is not below a positive `scale`, or else its largest.
inline float round_up(FdDtype dtype, float scale) {
  with_float_format(dtype, [&](auto format) {
    const float exact = lesser(scale, format.kLargest);
    char bytes[sizeof(Floats)];
    format.write(bytes, splat(exact));
    // Only 16-bit formats can have rounded down; their next value has the next bit pattern.
    if (format.read(bytes)[0] < exact) store(bytes, load<Shorts>(bytes) + 1);
    scale = format.read(bytes)[0];
  });
  return scale;
}

inline void write_scale(FdDtype dtype, float scale, char* to) {
  with_float_format(dtype, [&](auto format) {
    char bytes[sizeof(Floats)];
    format.write(bytes, splat(scale));
    __builtin_memcpy(to, bytes, format.kBytes);
  });
}

// The nearest int16 to each value times `factor`, with the two vectors' lanes in turn.
FD_INLINE ManyShorts round_to_int16(Pair both, float factor) {
  // 0x1.8p23 leaves the nearest integer in the low bits.
  const auto rounded = [=](Floats x) { return bits_of(fma(x, splat(factor), splat(0x1.8p23f))); };
  return ManyShorts((rounded(both.first) & 0xffff) | rounded(both.second) << 16);
}

// A step's codes as rows of 16-bit numbers, by widen(from, to) of each strip. Converting in a pass
// of its own is faster than inside the products.
template <int kStripBytes, typename Widen>
Runs widen_runs(const Runs& stored, int head_dim, Workspace& workspace, Widen widen) {
  constexpr int kGrowth = 2 * kStrip / kStripBytes;
  const Spans spans(stored, 2 * head_dim / kGrowth);
  const int64_t last = spans.bytes - kStripBytes;
  Runs halves{{}, 2 * head_dim};
  char* to = reinterpret_cast<char*>(workspace.halves);
  for (int i = 0; i < kStepRuns; ++i) {
    halves.run[i] = to;
    for (int span = 0; span < spans.count; ++span, to += spans.bytes * kGrowth) {
      const char* from = stored.run[i] + span * stored.stride;
#pragma GCC unroll 4
      for (int64_t at = 0; at < last; at += kStripBytes) widen(from + at, to + at * kGrowth);
      widen(from + last, to + last * kGrowth);
    }
  }
  return halves;
}

}  // namespace fd::cpu::FD_ISA
