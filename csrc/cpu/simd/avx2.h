// The primitives on AVX2 with FMA and F16C. portable.h says what each one does.
#pragma once

#include <immintrin.h>

#include "cpu/simd/vectors.h"

namespace fd::cpu::avx2 {

// 16 registers.
constexpr int kProductRows = 6;
constexpr int kDotRows = 5;
constexpr int kDotKeys = 2;

FD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FD_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FD_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
FD_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }

FD_INLINE Pair unzip_lanes(Floats a, Floats b) {
  return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
}

FD_INLINE Pair unzip_quads(Floats a, Floats b) {
  return {_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31)};
}

FD_INLINE Pair zip(Floats a, Floats b) {
  return unzip_quads(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
}

FD_INLINE Floats look_up(const float (&table)[16], Words index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(table), __m256i(index)),
                          _mm256_permutevar8x32_ps(load(table + 8), __m256i(index)),
                          from_bits(index << 28));
}

FD_INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
FD_INLINE Words widen(Bytes x) { return Words(_mm256_cvtepu8_epi32(__m128i{int64_t(x), 0})); }
FD_INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
FD_INLINE Shorts to_half(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FD_INLINE Shorts narrow(Words x) {
  const __m256i words = __m256i(x);
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

FD_INLINE Bytes narrow(Shorts x) { return Bytes(_mm_packus_epi16(__m128i(x), __m128i(x))[0]); }

FD_INLINE ManyShorts sign_extend(ManyBytes x) {
  return ManyShorts(_mm256_cvtepi8_epi16(__m128i(x)));
}

}  // namespace fd::cpu::avx2
