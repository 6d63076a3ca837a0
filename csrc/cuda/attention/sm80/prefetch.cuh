// Puts memory to work while the previous kernel still runs (sm_90).
#pragma once

#include "cuda/attention/sm80/stage.cuh"

namespace fd::cuda {

// Asks L2 for the first kKeys keys of the block's share. The previous kernel may be writing the
// plan or the table, so nothing read here is trusted.
template <typename Stage, int kKeys>
__device__ inline void prefetch_share(const AttentionArgs& a) {
  constexpr int kRunKeys = 16;  // which lie in one block
  const Piece piece = Coming<Piece, true>(a.view.narrow, blockIdx.x).get();
  const FdSequences& seqs = a.sequences;
  const FdCache& cache = a.cache;
  const uint32_t key = (piece.kv_begin & -kRunKeys) + threadIdx.x * kRunKeys;
  if (threadIdx.x * kRunKeys >= kKeys || piece.num_rows <= 0 || key >= piece.kv_end ||
      uint32_t(piece.seq) >= seqs.num_seqs || uint32_t(piece.kv_head) >= cache.num_kv_heads ||
      key >> a.block_shift >= seqs.table_width) {
    return;
  }
  const int block = __ldcg(table_row(a, piece.seq) + (key >> a.block_shift));
  if (uint32_t(block) >= cache.num_blocks) return;
  const auto prefetch = [&](const FdPaged& paged, int row_bytes, bool side_by_side) {
    if (!paged.data) return;
    const char* row = address_in(paged, block, piece.kv_head, key & (cache.block_size - 1));
    if (side_by_side) return prefetch_to_l2(row, kRunKeys * row_bytes);
#pragma unroll 1
    for (int i = 0; i < kRunKeys; ++i, row += paged.token_stride) {
      for (int byte = 0; byte < row_bytes; byte += 128) prefetch_line_to_l2(row + byte);
    }
  };
  prefetch(cache.k, Stage::kRowBytes, cache.k.token_stride == Stage::kRowBytes);
  prefetch(cache.v, Stage::kRowBytes, cache.v.token_stride == Stage::kRowBytes);
  if constexpr (Stage::kQuantized) {
    const int scale_bytes = cache.scale_dtype == FD_FLOAT32 ? 4 : 2;
    prefetch(cache.k_scale, scale_bytes, a.packed_scales);
    prefetch(cache.v_scale, scale_bytes, a.packed_scales);
  }
}

}  // namespace fd::cuda
