// Conversions between float32 and the formats of elements.
#pragma once

#include "cpu/kernel_set.h"
#include "cpu/simd/simd.h"

namespace fd::cpu::FD_ISA {

// Attention reads a cache in strips of two vectors.
constexpr int kStrip = 2 * kLanes;
static_assert(kWidestStrip % kStrip == 0 && kStepKeys % kStrip == 0 && kRunKeys % kLanes == 0);

// A row need not be whole strips. Its last strip then ends with the row, and so repeats some
// columns of the one before: nothing outside the row is read, and no load needs a mask.
constexpr int in_whole_strips(int columns) { return (columns + kStrip - 1) & -kStrip; }

// Calls body(first element) for vectors that cover `count` >= kLanes elements in the same way.
template <typename Body>
FD_INLINE void for_vectors(int count, Body body) {
  for (int i = 0; i < count - kLanes; i += kLanes) body(i);
  body(count - kLanes);
}

// Replaces each of those vectors by change(vector, its first element).
template <typename Change>
FD_INLINE void update_vectors(float* row, int count, Change change) {
  const Floats last = change(load(row + count - kLanes), count - kLanes);
  for (int i = 0; i < count - kLanes; i += kLanes) store(row + i, change(load(row + i), i));
  store(row + count - kLanes, last);
}

// A format has kBytes per element. `read` and `write` move one vector, rounding to nearest even.
// `read_strip` is the fastest way to read two, and may reorder them (see to_strip_order).
struct Float32 {
  static constexpr int kBytes = 4;
  static constexpr float kLargest = __FLT_MAX__;
  static constexpr bool kSplitsStrips = false;
  static FD_INLINE Floats read(const char* from) { return load(from); }
  static FD_INLINE void write(char* to, Floats x) { store(to, x); }
  static FD_INLINE Pair read_strip(const char* from) {
    return {read(from), read(from + kLanes * kBytes)};
  }
};

struct Float16 {
  static constexpr int kBytes = 2;
  static constexpr float kLargest = 65504;
  static constexpr bool kSplitsStrips = false;
  static FD_INLINE Floats read(const char* from) { return from_half(load<Shorts>(from)); }
  static FD_INLINE void write(char* to, Floats x) { store(to, to_half(x)); }
  static FD_INLINE Pair read_strip(const char* from) {
    return {read(from), read(from + kLanes * kBytes)};
  }
};

struct BFloat16 {
  static constexpr int kBytes = 2;
  static constexpr float kLargest = 0x1.fep127f;
  static constexpr bool kSplitsStrips = true;
  static FD_INLINE Floats read(const char* from) {
    return from_bits(widen(load<Shorts>(from)) << 16);
  }
  static FD_INLINE void write(char* to, Floats x) {
    const Words bits = bits_of(x);
    const Words rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
    store(to, narrow(rounded >> 16));
  }
  // The even columns, then the odd ones: one instruction per vector.
  static FD_INLINE Pair read_strip(const char* from) {
    const Words both = load_once<Words>(from);
    return {from_bits(both << 16), from_bits(both & 0xffff0000)};
  }
};

struct E4M3 {
  static constexpr int kBytes = 1;
  static constexpr float kLargest = 448;
  static constexpr float kHalfFactor = 256;
  // Saturates.
  static FD_INLINE void write(char* to, Floats x) {
    const Floats size = abs(x) > kLargest ? splat(kLargest) : abs(x);
    const Words bits = bits_of(size);
    const Words normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const Words subnormal = bits_of(size + 0x1p14f) & 0xf;  // the last bit of 2^14 is worth 2^-9
    const Words code = size < 0x1p-6f ? subnormal : size == size ? normal : Words{} + 0x7f;
    store(to, narrow(narrow(code | (bits_of(x) >> 24 & 0x80))));
  }
  // Widens a strip to the float16 with the same sign, exponent and mantissa fields. That is
  // value / kHalfFactor, subnormals included.
  static FD_INLINE void widen_strip(const char* from, char* to) {
    store(to, sign_extend(load<ManyBytes>(from)) << 7 & 0xbfff);
  }
};

template <typename Body>
FD_INLINE void with_float_format(FdDtype dtype, Body body) {
  if (dtype == FD_BFLOAT16) return body(BFloat16{});
  if (dtype == FD_FLOAT16) return body(Float16{});
  body(Float32{});
}

inline void read_floats(FdDtype dtype, const char* from, int count, float factor, float* to) {
  with_float_format(dtype, [=](auto format) {
    for_vectors(count,
                [=](int i) { store(to + i, format.read(from + i * format.kBytes) * factor); });
  });
}

template <typename Format>
void write_floats(const float* from, int count, char* to) {
  for_vectors(count, [=](int i) { Format::write(to + i * Format::kBytes, load(from + i)); });
}

inline void write_floats(FdDtype dtype, const float* from, int count, char* to) {
  with_float_format(dtype, [=](auto format) { write_floats<decltype(format)>(from, count, to); });
}

// Puts a row's columns into the order in which read_strip gives them, with 0 for those that its
// last strip repeats. Queries and softmax states are kept so, and the cache's elements are never
// shuffled.
template <typename Format>
void to_strip_order(float* row, int count) {
  if (const int rest = count % kStrip) {
    float* last = row + count - rest;
    __builtin_memmove(last + kStrip - rest, last, rest * sizeof(float));
    __builtin_memset(last, 0, (kStrip - rest) * sizeof(float));
  }
  if (!Format::kSplitsStrips) return;
  for (float* strip = row; strip < row + count; strip += kStrip) {
    Longs both;
    __builtin_memcpy(&both, strip, sizeof both);
    store(strip, __builtin_convertvector(both, Words));
    store(strip + kLanes, __builtin_convertvector(both >> 32, Words));
  }
}

template <typename Format>
void from_strip_order(float* row, int count) {
  for (float* strip = row; Format::kSplitsStrips && strip < row + count; strip += kStrip) {
    store(strip, zip(load(strip), load(strip + kLanes)));
  }
  if (const int rest = count % kStrip) {
    float* last = row + count - rest;
    __builtin_memmove(last, last + kStrip - rest, rest * sizeof(float));
  }
}

}  // namespace fd::cpu::FD_ISA
