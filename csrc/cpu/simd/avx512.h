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
FD_INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

FD_INLINE Pair unzip_lanes(Floats a, Floats b) {
  return {_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xdd)};
}

FD_INLINE Pair unzip_quads(Floats a, Floats b) {
  return {_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xdd)};
}

FD_INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
FD_INLINE Shorts narrow(Words x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
FD_INLINE Bytes narrow(Shorts x) { return Bytes(_mm256_cvtepi16_epi8(__m256i(x))); }
FD_INLINE Floats from_half(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
FD_INLINE Shorts to_half(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FD_INLINE Pair load_e4m3(const void* codes) {
  const __m512i shifted = _mm512_slli_epi16(_mm512_cvtepi8_epi16(load<__m256i>(codes)), 7);
  const __m512i halves = _mm512_and_si512(shifted, _mm512_set1_epi16(~0x4000));
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(halves)),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(halves, 1))};
}

}  // namespace fd::cpu::avx512
