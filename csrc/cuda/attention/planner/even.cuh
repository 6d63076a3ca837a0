// A plan without the planner, for a few sequences of one token each. Every tile gets as many
// blocks, so a sequence's pieces depend on its own length alone.
#pragma once

#include "cuda/attention/planner/tools.cuh"

namespace fd::cuda {

// The blocks for each tile, or 0 if the planner would save more time than it takes.
inline int even_parts(const AttentionArgs& a) {
  const LineSchedule& s = a.schedule.hopper_line();
  const int tiles = a.num_tokens * ceil_div(a.group, s.rows.value);
  if (!a.schedule.only_hopper || a.deterministic || tiles > s.blocks) return 0;
  const int steps = ceil_div(a.sequences.table_width * a.cache.block_size, s.step);
  const int parts = s.blocks / tiles;
  const int planned = ceil_div(tiles * steps, s.blocks) + kPlannerCost;
  return ceil_div(steps, parts) <= planned ? parts : 0;
}

// One block calls it for each sequence.
__device__ inline void cut_evenly(const AttentionArgs& a, int seq, int length, int parts) {
  const LineSchedule& s = a.schedule.hopper_line();
  const int blocks = ceil_div(a.group, s.rows.value) * parts, shift = log2_of(s.step);
  const bool is_last = seq == a.num_tokens - 1;  // it leaves the blocks that are over without rows
  for (int i = threadIdx.x; i < (is_last ? s.blocks - seq * blocks : blocks); i += blockDim.x) {
    const int block = seq * blocks + i, index = i % parts, row = i / parts * s.rows.value;
    const Tile tile{seq, seq, 1, length, row, min(s.rows.value, a.group - row), 0, length};
    const int steps = steps_of(tile, shift), share = ceil_div(steps, parts);
    Piece piece = piece_of(tile, 0, shift, index * share, (index + 1) * share);
    piece.index = index;
    piece.count = ceil_div(steps, share);
    piece.partial = (block - index) * s.run_rows;
    piece.partial_stride = tile.num_rows;
    if (i >= blocks || index >= piece.count) piece.num_rows = 0;
    a.view.narrow[block] = piece;
    if (piece.num_rows > 0) clear_counters(a, piece);
  }
  if (threadIdx.x == 0) a.view.seq_lens[seq] = length;
  if (threadIdx.x != 0 || !is_last) return;
  *a.view.header = {a.schedule.signature};
  a.view.header->hopper_shares = s.blocks;
  *a.view.progress = {};
}

}  // namespace fd::cuda
