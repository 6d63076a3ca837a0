// The stored number formats, eight values at a time. Only float16 uses the hardware's conversions.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cfloat>
#include <cstdint>

#include "common/error.h"
#include "common/formats.h"

namespace fd::iluvatar {

constexpr int kChunk = 8;

struct alignas(16) Chunk {
  float x[kChunk];
};

// A format has kBits a value, and converts one with widen() and narrow(). As the format of a cache
// it may be kScaled, and then has scale_for().
struct Bf16 {
  static constexpr int kBits = 16;
  static constexpr bool kScaled = false;
  static constexpr float kLargest = 0x1.fep127f;
  __device__ static float widen(uint32_t bits) { return __uint_as_float(bits << 16); }
  __device__ static uint32_t narrow(float x) {
    const uint32_t bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Fp16 {
  static constexpr int kBits = 16;
  static constexpr bool kScaled = false;
  static constexpr float kLargest = 65504.f;
  __device__ static float widen(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }
  __device__ static uint32_t narrow(float x) { return __half_as_ushort(__float2half_rn(x)); }
};

// The least value of the format that is not below x, or else its largest.
template <typename Format>
__device__ float rounded_up(float x) {
  const float capped = fminf(x, Format::kLargest);
  const uint32_t bits = Format::narrow(capped);
  return Format::widen(bits + (Format::widen(bits) < capped));
}

// E4M3, saturating.
struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr bool kScaled = true;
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

  // write_cache.h gives the rule.
  __device__ static float scale_for(float absmax, FdDtype dtype, FdDtype scale_dtype) {
    if (absmax == 0.f) return 0.f;
    float scale = fmaxf(absmax / kLargest, FLT_MIN);
    if (scale_dtype == FD_FLOAT16) scale = rounded_up<Fp16>(scale);
    if (scale_dtype == FD_BFLOAT16) scale = rounded_up<Bf16>(scale);
    const float largest = dtype == FD_FLOAT16 ? Fp16::kLargest : Bf16::kLargest;
    return kLargest * scale > largest ? fmaxf(scale, largest / 256) : scale;
  }
};

// Returns body(the struct of the cache's format).
template <typename Body>
auto with_format(const FdCache& cache, Body body) {
  switch (cache.format) {
    case FD_FORMAT_FP16:
      return body(Fp16{});
    case FD_FORMAT_BF16:
      return body(Bf16{});
    case FD_FORMAT_FP8:
      return body(Fp8{});
    default:
      fail(FD_INVALID_ARGUMENT, "cache_format ", kFormats[cache.format].name,
           " has no kernels on an Iluvatar device");
  }
}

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
  if (dtype == FD_FLOAT16) {
    static_cast<Packed<Fp16>*>(data)[i / kChunk] = Packed<Fp16>::from(chunk);
  } else {
    static_cast<Packed<Bf16>*>(data)[i / kChunk] = Packed<Bf16>::from(chunk);
  }
}

// The element at which a head of a token starts.
__device__ inline int64_t offset_of(const FdHeads& heads, int token, int head) {
  return token * heads.token_stride + head * heads.head_stride;
}

// Where a token is in the cache. A block of -1 is nowhere.
struct Slot {
  int32_t block, offset;
};

// The row, or the scale, that a head of a token has in one of the cache's tensors.
__device__ inline char* row_of(const FdPaged& tensor, Slot slot, int head) {
  return static_cast<char*>(tensor.data) + slot.block * tensor.block_stride +
         head * tensor.head_stride + slot.offset * tensor.token_stride;
}

}  // namespace fd::iluvatar
