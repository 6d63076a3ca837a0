#pragma once

#include <cuda_runtime.h>

#ifdef __aarch64__
using __half = __fp16;
#else
using __half = _Float16;
#endif

inline float __half2float(const __half& x) { return x; }
inline auto __float2half_rn(float x) { return static_cast<__half>(x); }
inline auto __ushort_as_half(uint16_t bits) { return same_bits<__half>(bits); }
inline uint16_t __half_as_ushort(const __half& x) { return same_bits<uint16_t>(x); }
