// The primitives that each instruction set provides, for any little-endian CPU. Four lanes map
// onto SSE2 and NEON.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "cpu/simd/vectors.h"

namespace fd::cpu::portable {

static_assert(kLanes == 4 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

// Register blocks: rows of a matrix product (two vectors each), and rows by keys of dot products.
constexpr int kProductRows = 5;
constexpr int kDotRows = 4;
constexpr int kDotKeys = 2;

// a * b + c, fused where the hardware can.
FD_INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __FP_FAST_FMAF
  return Floats{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
#else
  return a * b + c;
#endif
}

// Both give b where either is NaN.
FD_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
FD_INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

FD_INLINE Floats sqrt(Floats x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// The even and the odd lanes of a, then of b, within each quad of four lanes.
FD_INLINE Pair unzip_lanes(Floats a, Floats b) {
  return {Floats{a[0], a[2], b[0], b[2]}, Floats{a[1], a[3], b[1], b[3]}};
}

// The even and the odd quads of a, then of b.
FD_INLINE Pair unzip_quads(Floats a, Floats b) { return {a, b}; }

// The lanes of a and b in turn.
FD_INLINE Pair zip(Floats a, Floats b) {
  return {Floats{a[0], b[0], a[1], b[1]}, Floats{a[2], b[2], a[3], b[3]}};
}

// The entries that the low four bits of each index name.
FD_INLINE Floats look_up(const float (&table)[16], Words index) {
  return Floats{table[index[0] & 15], table[index[1] & 15], table[index[2] & 15],
                table[index[3] & 15]};
}

FD_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
FD_INLINE Words widen(Bytes x) { return __builtin_convertvector(x, Words); }

// The values must fit.
FD_INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
FD_INLINE Bytes narrow(Shorts x) { return __builtin_convertvector(x, Bytes); }

#ifdef __aarch64__
FD_INLINE Floats from_half(Shorts x) { return Floats(vcvt_f32_f16(float16x4_t(x))); }
FD_INLINE Shorts to_half(Floats x) { return Shorts(vcvt_f16_f32(float32x4_t(x))); }
#else
FD_INLINE Floats from_half(Shorts x) {
  const Words half = widen(x);
  const Words shifted = (half & 0x7fff) << 13;
  const Floats finite = from_bits(shifted + (112 << 23));
  const Floats subnormal = from_bits(shifted + (113 << 23)) - 0x1p-14f;
  const Floats special = from_bits(shifted | 0x7f800000);
  const Floats size = finite < 0x1p-14f ? subnormal : finite >= 0x1p16f ? special : finite;
  return from_bits(bits_of(size) | (half & 0x8000) << 16);
}

// Rounds to nearest even.
FD_INLINE Shorts to_half(Floats x) {
  const Words bits = bits_of(x) & 0x7fffffff;
  const Floats size = from_bits(bits);
  const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words subnormal = bits_of(size + 0.5f) & 0x7ff;  // the last bit of 0.5 is worth 2^-24
  const Words special = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return narrow(half | (bits_of(x) >> 16 & 0x8000));
}
#endif

FD_INLINE ManyShorts sign_extend(ManyBytes x) { return __builtin_convertvector(x, ManyShorts); }

}  // namespace fd::cpu::portable
