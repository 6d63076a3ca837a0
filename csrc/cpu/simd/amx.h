// AMX's instructions. Its eight registers hold up to 16 rows of one vector each, and are named by
// number. GCC's intrinsics do not tell the compiler which memory they touch.
#pragma once

#include "cpu/simd/avx512.h"

namespace fd::cpu::avx512 {

// The registers' shapes, as the CPU reads them. Palette 0 releases the registers.
struct alignas(64) AmxShapes {
  uint8_t palette, reserved[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

FD_INLINE void amx_get_shapes(AmxShapes& shapes) { asm volatile("sttilecfg %0" : "=m"(shapes)); }
FD_INLINE void amx_set_shapes(const AmxShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

template <int kTo>
FD_INLINE void amx_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

// Strides are in floats.
template <int kTo>
FD_INLINE void amx_load(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTo) : "memory");
}

template <int kFrom>
FD_INLINE void amx_store(Floats* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kFrom) : "memory");
}

// sums[r] += dot_twins(lane i of a[r], b[i]) for each i. The terms meet each other first. With
// kIntegers, a lane of `a` or `b` holds four int8, and one of `sums` an int32.
template <bool kIntegers, int kSums, int kA, int kB>
FD_INLINE void amx_multiply_add() {
  if constexpr (kIntegers) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  } else {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
  }
}

}  // namespace fd::cpu::avx512
