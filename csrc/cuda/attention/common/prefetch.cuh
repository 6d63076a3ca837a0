// Puts memory to work while the previous kernel still runs (sm_90).
#pragma once

#include "cuda/attention/common/pages.cuh"

namespace fd::cuda {

// Asks L2 for the first kKeys keys of the block's share, with kThreads threads. The previous kernel
// may be writing the plan or the table, so nothing read here is trusted.
template <int kHeadDim, typename Format, int kKeys, int kThreads>
__device__ inline void prefetch_share(const AttentionArgs& a) {
  constexpr int kRunKeys = 16;  // which lie in one block
  constexpr int kLanes = kRunKeys * kThreads / (kThreads < kKeys ? kKeys : kThreads);  // of one run
  const uint32_t run = threadIdx.x % kThreads / kLanes, lane = threadIdx.x % kLanes;
  const Piece piece = Coming<Piece, true>(a.view.narrow, blockIdx.x).get();
  const FdSequences& seqs = a.sequences;
  const FdCache& cache = a.cache;
  const uint32_t key = (piece.kv_begin & -kRunKeys) + run * kRunKeys;
  if (run * kRunKeys >= kKeys || piece.num_rows <= 0 || key >= piece.kv_end ||
      uint32_t(piece.seq) >= seqs.num_seqs || uint32_t(piece.kv_head) >= cache.num_kv_heads ||
      key >> a.block_shift >= seqs.table_width) {
    return;
  }
  const int block = __ldcg(table_row(a, piece.seq) + (key >> a.block_shift));
  if (uint32_t(block) >= cache.num_blocks) return;
  const auto prefetch = [&](const FdPaged& paged, int row_bytes, bool side_by_side) {
    if (!paged.data) return;
    const char* first = address_in(paged, block, piece.kv_head, key & (cache.block_size - 1));
    if (side_by_side) {
      if (lane == 0) prefetch_to_l2(first, kRunKeys * row_bytes);
      return;
    }
#pragma unroll 1
    for (int i = lane; i < kRunKeys; i += kLanes) {
      const char* row = advance(first, i, paged.token_stride);
      for (int byte = 0; byte < row_bytes; byte += 128) prefetch_line_to_l2(row + byte);
    }
  };
  constexpr int kRowBytes = kHeadDim * Format::kValueBytes;
  prefetch(cache.k, kRowBytes, cache.k.token_stride == kRowBytes);
  prefetch(cache.v, kRowBytes, cache.v.token_stride == kRowBytes);
  if constexpr (Format::kQuantized) {
    prefetch(cache.k_scale, a.scale_bytes, a.packed_scales);
    prefetch(cache.v_scale, a.scale_bytes, a.packed_scales);
  }
}

}  // namespace fd::cuda
