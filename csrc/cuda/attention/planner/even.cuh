// A plan without the planner, for a few sequences of one token each. Every tile gets as many
// blocks, so a sequence's pieces depend on its own length alone.
#pragma once

#include "cuda/attention/planner/tools.cuh"

namespace fd::cuda {

// The blocks for each tile, or 0 if the planner would save more time than it takes.
inline int even_parts(const AttentionArgs& a) {
  const Schedule& s = a.schedule;
  const int tiles = a.num_tokens * ceil_div(a.group, s.narrow_rows);
  if (!s.only_hopper || a.deterministic || tiles > s.narrow_blocks) return 0;
  const int steps = ceil_div(a.sequences.table_width * a.cache.block_size, s.narrow_step);
  const int parts = s.narrow_blocks / tiles;
  const int planned = ceil_div(tiles * steps, s.narrow_blocks) + kPlannerCost;
  return ceil_div(steps, parts) <= planned ? parts : 0;
}

// One block calls it for each sequence.
__device__ inline void cut_evenly(const AttentionArgs& a, int seq, int length, int parts) {
  const Schedule& s = a.schedule;
  const int blocks = ceil_div(a.group, s.narrow_rows) * parts, shift = log2_of(s.narrow_step);
  const bool is_last = seq == a.num_tokens - 1;  // it leaves the blocks that are over without rows
  for (int i = threadIdx.x; i < (is_last ? s.narrow_blocks - seq * blocks : blocks);
       i += blockDim.x) {
    const int block = seq * blocks + i, index = i % parts, row = i / parts * s.narrow_rows;
    const Tile tile{seq, seq, 1, length, row, min(s.narrow_rows, a.group - row), 0, length};
    const int steps = steps_of(tile, shift), share = ceil_div(steps, parts);
    Piece piece = piece_of(tile, 0, shift, index * share, (index + 1) * share);
    piece.index = index;
    piece.count = ceil_div(steps, share);
    piece.partial = (block - index) * s.narrow_run_rows;
    piece.partial_stride = tile.num_rows;
    if (i >= blocks || index >= piece.count) piece.num_rows = 0;
    a.view.narrow[block] = piece;
    if (piece.num_rows > 0) clear_counters(a, piece);
  }
  if (threadIdx.x == 0) a.view.seq_lens[seq] = length;
  if (threadIdx.x != 0 || !is_last) return;
  *a.view.header = {s.signature};
  a.view.header->num_shares = s.narrow_blocks;
  *a.view.progress = {};
}

}  // namespace fd::cuda
