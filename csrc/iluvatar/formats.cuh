// The stored number formats, eight values at a time. Only float16 uses the hardware's conversions.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "fd_ops/types.h"

namespace fd::iluvatar {

constexpr int kChunk = 8;

struct alignas(16) Chunk {
  float x[kChunk];
};

struct Bf16 {
  static constexpr int kBits = 16;
  __device__ static float widen(uint32_t bits) { return __uint_as_float(bits << 16); }
  __device__ static uint32_t narrow(float x) {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Fp16 {
  static constexpr int kBits = 16;
  static constexpr float kLargest = 65504.f;
  __device__ static float widen(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static uint32_t narrow(float x) { return __half_as_ushort(__float2half_rn(x)); }
};

// E4M3, saturating.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr float kLargest = 448.f;

  // Through float16's places, whose exponent has a bias larger by 8.
  __device__ static float widen(uint32_t bits) {
    return Fp16::widen((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.f;
  }
  __device__ static uint32_t narrow(float x) {
    const uint32_t sign = __float_as_uint(x) >> 24 & 0x80;
    const float magnitude = fminf(fabsf(x), kLargest);
    if (magnitude < 0x1p-6f) return sign | static_cast<uint32_t>(rintf(magnitude * 0x1p9f));
    const uint32_t bits = __float_as_uint(magnitude);
    const uint32_t rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return sign | (rounded - ((127 - 7) << 3));
  }
};

// A chunk as it is stored. It moves in one load or store.
template <typename Format>
struct alignas(Format::kBits) Packed {
  static constexpr int kPerWord = 32 / Format::kBits;
  uint32_t words[kChunk / kPerWord];

  __device__ static Packed from(const Chunk& chunk) {
    Packed packed{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      packed.words[i / kPerWord] |= Format::narrow(chunk.x[i]) << (i % kPerWord * Format::kBits);
    }
    return packed;
  }

  __device__ Chunk values() const {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      chunk.x[i] = Format::widen(words[i / kPerWord] >> (i % kPerWord * Format::kBits));
    }
    return chunk;
  }
};

// Outside the inner loops a dtype is a value, which keeps the number of kernels small.
__device__ inline float load_value(const void* data, FdDtype dtype, int64_t i) {
  if (dtype == FD_FLOAT32) return static_cast<const float*>(data)[i];
  const uint32_t bits = static_cast<const uint16_t*>(data)[i];
  return dtype == FD_FLOAT16 ? Fp16::widen(bits) : Bf16::widen(bits);
}

__device__ inline void store_value(void* data, FdDtype dtype, int64_t i, float x) {
  if (dtype == FD_FLOAT32) {
    static_cast<float*>(data)[i] = x;
  } else {
    static_cast<uint16_t*>(data)[i] = dtype == FD_FLOAT16 ? Fp16::narrow(x) : Bf16::narrow(x);
  }
}

// The chunk that starts at element i of a 16-bit tensor.
__device__ inline Chunk load_chunk(const void* data, FdDtype dtype, int64_t i) {
  if (dtype == FD_FLOAT16)
    return Packed<Fp16>(static_cast<const Packed<Fp16>*>(data)[i / kChunk]).values();
  return Packed<Bf16>(static_cast<const Packed<Bf16>*>(data)[i / kChunk]).values();
}

__device__ inline void store_chunk(void* data, FdDtype dtype, int64_t i, const Chunk& chunk) {
  if (dtype == FD_UINT8) {
    static_cast<Packed<Fp8>*>(data)[i / kChunk] = Packed<Fp8>::from(chunk);
  } else if (dtype == FD_FLOAT16) {
    static_cast<Packed<Fp16>*>(data)[i / kChunk] = Packed<Fp16>::from(chunk);
  } else {
    static_cast<Packed<Bf16>*>(data)[i / kChunk] = Packed<Bf16>::from(chunk);
  }
}

// The element at which a head of a token starts.
__device__ inline int64_t offset_of(const FdHeads& heads, int token, int head) {
  return token * heads.token_stride + head * heads.head_stride;
}

// The row, of head_dim values or of one scale, that a head of a token has in the cache.
__device__ inline int64_t cache_row(const FdCache& cache, int64_t block, int head, int offset) {
  return (block * cache.num_kv_heads + head) * cache.block_size + offset;
}

}  // namespace fd::iluvatar
