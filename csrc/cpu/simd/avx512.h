// The primitives on AVX-512 F, BW, DQ and VL. portable.h says what each one does.
#pragma once

// GCC 12 warns about the placeholder operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/vectors.h"

namespace fd::cpu::avx512 {

// 32 registers.
constexpr int kProductRows = 8;
constexpr int kDotRows = 5;
constexpr int kDotKeys = 4;

FD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FD_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
FD_INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
FD_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

FD_INLINE Pair unzip_lanes(Floats a, Floats b) {
  return {_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd)};
}

FD_INLINE Pair unzip_quads(Floats a, Floats b) {
  return {_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xdd)};
}

FD_INLINE Pair zip(Floats a, Floats b) {
  const Ints lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  return {_mm512_permutex2var_ps(a, __m512i(lanes), b),
          _mm512_permutex2var_ps(a, __m512i(lanes + 8), b)};
}

FD_INLINE Floats look_up(const float (&table)[16], Words index) {
  return _mm512_permutexvar_ps(__m512i(index), load(table));
}

FD_INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
FD_INLINE Words widen(Bytes x) { return Words(_mm512_cvtepu8_epi32(__m128i(x))); }
FD_INLINE Shorts narrow(Words x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
FD_INLINE Bytes narrow(Shorts x) { return Bytes(_mm256_cvtepi16_epi8(__m256i(x))); }
FD_INLINE Floats from_half(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
FD_INLINE Shorts to_half(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FD_INLINE ManyShorts sign_extend(ManyBytes x) {
  return ManyShorts(_mm512_cvtepi8_epi16(__m256i(x)));
}

#ifdef FD_BF16_KERNELS
// AVX-512 BF16 and VNNI. Intrinsics would need flags that let the compiler use them anywhere in the
// set.
FD_INLINE Floats dot_twins(Floats a, Floats b, Floats c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

// The lanes hold integers. Casting them to Ints would make GCC copy every sum.
FD_INLINE Floats dot_integer_twins(Floats a, Floats b, Floats c) {
  asm("vpdpwssd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  return c;
}

FD_INLINE Floats round_to_twins(Floats first, Floats second) {
  Floats twins;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(twins) : "v"(first), "v"(second));
  return twins;
}
#endif

}  // namespace fd::cpu::avx512
