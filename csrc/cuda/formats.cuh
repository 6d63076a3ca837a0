// The cache formats of the CUDA kernels: one struct each, and a line in with_format.
#pragma once

#include <cuda_fp8.h>

#include "common/error.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {

// Rows in the model's 16-bit type.
struct Plain {
  static constexpr bool kQuantized = false;
  static constexpr int kValueBytes = 2;
};

// A quantised format stores a code for each value and a scale for each row. The tensor cores
// multiply the codes as float16.
struct Fp8 {
  static constexpr bool kQuantized = true;
  static constexpr int kValueBytes = 1;
  static constexpr float kLargestCode = 448.f;

  // Two values, already divided by their scale, as two codes.
  __device__ static uint32_t encode(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  }

  // Four codes as two float16 pairs, exactly: bytes 0 and 1, then bytes 2 and 3.
  __device__ static uint2 widen(uint32_t codes) {
    uint2 pairs;
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high;\n"
        "mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n"
        "cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
#else
    // Move exponent and mantissa to float16's places; the two biases differ by 8.
    const auto widen = [](uint32_t high_bytes) {
      const uint32_t moved = (high_bytes & 0x80008000) | ((high_bytes & 0x7f007f00) >> 1);
      return bits_as<uint32_t>(__hmul2(bits_as<half2>(moved), __float2half2_rn(256.f)));
    };
    pairs = {widen(__byte_perm(codes, 0, 0x1404)), widen(__byte_perm(codes, 0, 0x3424))};
#endif
    return pairs;
  }
};

// Calls visit(T{}, Format{}) with the model's type and the cache's format.
template <typename Visit>
void with_format(FdDtype dtype, FdCacheFormat format, Visit visit) {
  const auto with_type = [&](auto tag) {
    dtype == FD_FLOAT16 ? visit(fp16{}, tag) : visit(bf16{}, tag);
  };
  switch (format) {
    case FD_FORMAT_FP16:
    case FD_FORMAT_BF16:
      return with_type(Plain{});
    case FD_FORMAT_FP8:
      return with_type(Fp8{});
    default:
      fail(FD_INVALID_ARGUMENT, "the CUDA kernels lack this cache format");
  }
}

}  // namespace fd::cuda
