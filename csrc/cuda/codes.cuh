// How a row's values are stored, and how codes become the float16 that the tensor cores multiply.
#pragma once

#include <cuda_fp8.h>

#include "common/integer_rows.h"
#include "cuda/numeric.cuh"

namespace fd::cuda {

// The codes of a 32-bit word, exactly, as pairs of float16 that count in the codes' kUnit. `widen`
// pairs neighbours, and `widen_across` pairs the i-th codes of the word's halves.
template <int kCodeBits>
struct Pairs {
  uint32_t at[16 / kCodeBits];
};

struct DefaultCodes {
  static constexpr float kUnit = 1.f;
  static constexpr bool kSignedScale = false;
};

// The model's own type.
struct Floats : DefaultCodes {
  static constexpr int kBits = 16;
};

struct E4m3Codes : DefaultCodes {
  static constexpr int kBits = 8;
  static constexpr float kLargest = 448.f;

  // Two values, already divided by their scale, as two codes.
  __device__ static uint32_t encode(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
  }

  __device__ static Pairs<8> widen(uint32_t codes) {
    Pairs<8> pairs;
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .b16 low, high;\n"
        "mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low;\n"
        "cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.at[0]), "=r"(pairs.at[1])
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

  __device__ static Pairs<8> widen_across(uint32_t codes) {
    return widen(__byte_perm(codes, 0, 0x3120));
  }
};

// An integer that is put into the mantissa of a power of two adds to it. One subtraction then takes
// off that power and the code for zero.
__device__ inline uint32_t subtract(uint32_t pair, float amount) {
  return bits_as<uint32_t>(__hsub2(bits_as<half2>(pair), __float2half2_rn(amount)));
}

struct Int8Codes : DefaultCodes {
  static constexpr int kBits = 8;

  __device__ static Pairs<8> widen(uint32_t codes) {
    return {pair_of(codes, 0x4140), pair_of(codes, 0x4342)};
  }

  __device__ static Pairs<8> widen_across(uint32_t codes) {
    return {pair_of(codes, 0x4240), pair_of(codes, 0x4341)};
  }

 private:
  // 0x6400 is 1024, whose last bit counts 1.
  __device__ static uint32_t pair_of(uint32_t codes, uint32_t selector) {
    return subtract(__byte_perm(codes, 0x64, selector), 1024.f + Int8Row::kMiddle);
  }
};

struct Int4Codes {
  static constexpr int kBits = 4;
  static constexpr float kUnit = 64.f;
  static constexpr bool kSignedScale = true;

  __device__ static Pairs<4> widen_across(uint32_t codes) {
    const uint32_t high = codes >> 8;
    return {pair_of<0>(codes), pair_of<4>(codes), pair_of<0>(high), pair_of<4>(high)};
  }

 private:
  // Of four bits of each half, from kLowest on. That bit counts 1/8 in the mantissa of kPower. With
  // v = step / 8, Int4Row::level is 64 * (v * |v| + v).
  template <int kLowest>
  __device__ static uint32_t pair_of(uint32_t bits) {
    constexpr int kExponent = 7 - kLowest, kPower = 1 << kExponent;
    // (bits & mask) | power, of which the compiler would make two instructions.
    asm("lop3.b32 %0, %1, %2, %3, 0xea;"
        : "=r"(bits)
        : "r"(bits), "n"(0x000f000f << kLowest), "n"(0x04000400 * (15 + kExponent)));
    const half2 v = bits_as<half2>(subtract(bits, kPower + Int4Row::kMiddle / 8.f));
    return bits_as<uint32_t>(__hfma2(v, __habs2(v), v));
  }
};

// Eight neighbouring codes. Those of four bits fill only x.
__device__ inline uint2 load_eight(const char* codes, int bits) {
  return bits == 4 ? uint2{*reinterpret_cast<const uint32_t*>(codes), 0}
                   : *reinterpret_cast<const uint2*>(codes);
}

// Codes of four bits come in the order that costs least, and the rotation makes up for that.
template <int kBits>
__device__ inline uint32_t column_of_eight(uint32_t place) {
  return kBits == 4 ? place / 2 + place % 2 * 4 : place;
}

template <typename Codes>
__device__ inline uint4 widen_eight(uint2 codes) {
  if constexpr (Codes::kBits == 4) {
    return bits_as<uint4>(Codes::widen_across(codes.x));
  } else {
    const Pairs<8> low = Codes::widen(codes.x), high = Codes::widen(codes.y);
    return {low.at[0], low.at[1], high.at[0], high.at[1]};
  }
}

__device__ inline uint4 scale_eight(const uint4& values, half2 scale) {
  const auto scaled = [&](uint32_t pair) {
    return bits_as<uint32_t>(__hmul2(bits_as<half2>(pair), scale));
  };
  return {scaled(values.x), scaled(values.y), scaled(values.z), scaled(values.w)};
}

}  // namespace fd::cuda
