// Addresses in a strided cache.
#pragma once

#include <cstdint>

#include "cuda/numeric.cuh"
#include "fd_ops/types.h"

namespace fd::cuda {

// `count` strides on from `address`. Block and token strides fit 32 bits (requirements.h), so this
// is one instruction, which the compiler would not find.
template <typename Byte>
__device__ inline Byte* advance(Byte* address, uint32_t count, int64_t stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(uint32_t(stride)));
  return address;
}

// The row, or the scale, of a block's `token`.
__device__ inline char* address_in(const FdPaged& paged, uint32_t block, uint32_t head,
                                   uint32_t token) {
  char* start = static_cast<char*>(paged.data) + head * uint64_t(paged.head_stride);
  char* address = advance(advance(start, block, paged.block_stride), token, paged.token_stride);
  __builtin_assume(__isGlobal(address));
  return address;
}

// A scale, which is float32 or of the model's type T.
template <typename T>
__device__ inline float load_scale(const FdCache& cache, const char* scale) {
  return cache.scale_dtype == FD_FLOAT32 ? *reinterpret_cast<const float*>(scale)
                                         : float(*reinterpret_cast<const T*>(scale));
}

// The same in two steps, so that nothing waits for the load until the second.
__device__ inline uint32_t load_scale_bits(const FdCache& cache, const char* scale) {
  return cache.scale_dtype == FD_FLOAT32 ? *reinterpret_cast<const uint32_t*>(scale)
                                         : *reinterpret_cast<const uint16_t*>(scale);
}

template <typename T>
__device__ inline float scale_from_bits(const FdCache& cache, uint32_t bits) {
  return cache.scale_dtype == FD_FLOAT32 ? __uint_as_float(bits) : unpack<T>(bits).x;
}

}  // namespace fd::cuda
