// Addresses in a strided cache.
#pragma once

#include <cstdint>

#include "fd_ops/types.h"

namespace fd::cuda {

// Block and token strides fit 32 bits (requirements.h), so that each costs one instruction.
__device__ inline uint64_t tokens_apart(const FdPaged& paged, uint32_t tokens) {
  return uint64_t{tokens} * uint32_t(paged.token_stride);
}

// The row, or the scale, of a block's `token`.
__device__ inline char* address_in(const FdPaged& paged, uint32_t block, uint32_t head,
                                   uint32_t token) {
  return static_cast<char*>(paged.data) + head * uint64_t(paged.head_stride) +
         uint64_t{block} * uint32_t(paged.block_stride) + tokens_apart(paged, token);
}

}  // namespace fd::cuda
