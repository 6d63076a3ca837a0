// Where in the cache a new token goes.
#pragma once

#include "cuda/fault.cuh"
#include "fd_ops/write_cache.h"

namespace fd::cuda {

__device__ inline int64_t load_index(const void* data, FdDtype dtype, int i) {
  return dtype == FD_INT64 ? static_cast<const int64_t*>(data)[i]
                           : static_cast<const int32_t*>(data)[i];
}

// The token's slot, or -1 if it is padding or its slot is invalid.
__device__ inline int64_t find_slot(const FdWriteCacheParams& a, int token, Fault* fault) {
  const int block_size = a.cache.block_size;
  if (a.slots) {
    const int64_t slot = load_index(a.slots, a.slots_dtype, token);
    const int64_t num_slots = int64_t{a.cache.num_blocks} * block_size;
    if (slot >= -1 && slot < num_slots) return slot;
    fault->raise(FaultKind::kSlot, token, slot, num_slots);
    return -1;
  }
  const FdSequences& s = a.sequences;
  const int length = s.seq_lens[token];
  const int64_t capacity = int64_t{s.table_width} * block_size;
  if (length <= 0 || length > capacity) {
    if (length != 0) fault->raise(FaultKind::kSeqLen, token, length, capacity);
    return -1;
  }
  const int block = s.block_table[token * s.table_stride + (length - 1) / block_size];
  if (block >= 0 && block < a.cache.num_blocks) {
    return int64_t{block} * block_size + (length - 1) % block_size;
  }
  fault->raise(FaultKind::kBlockId, token, block, a.cache.num_blocks);
  return -1;
}

}  // namespace fd::cuda
