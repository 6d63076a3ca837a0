// Chooses the sequences whose codes the Hopper kernel widens beforehand (sm90/grid_widener.cuh).
#pragma once

#include "cuda/attention/planner/estimate.cuh"

namespace fd::cuda {

// What that saves for one KV head of a wide sequence, in steps of a block.
__device__ inline float widening_gain(const AttentionArgs& a, int seq, const Batch::Sequence& s) {
  return widening_tile_cost(a.kernel_dim) * wide_steps(a, seq, s, kWideningPieceCost) -
         kWideningCost * wide_steps(a, tile_of(a, seq, s, 0, s.rows));
}

// Deals out the scratch to the sequences that gain by it, and returns the runs taken.
__device__ inline int choose_widened(const AttentionArgs& a, const Batch& batch, int narrow_limit,
                                     bool after_line) {
  const int heads = a.cache.num_kv_heads;
  const auto gain = [&](int seq) {
    const Batch::Sequence s = batch[seq];
    return s.attends_wide(narrow_limit) ? widening_gain(a, seq, s) : -INFINITY;
  };
  const auto total_with = [&](float sign) {
    return sum_over(batch.size(), [&](int seq) -> int64_t {
      const float own = gain(seq);
      return own == -INFINITY ? 0.f : max(sign * own, 0.f) * heads;
    });
  };
  const int blocks = a.schedule.wide_blocks;
  const bool pays = total_with(+1.f) >= widening_phase_cost(after_line) * blocks;
  const int room = pays ? a.schedule.widened_room : 0;
  // Those that lose little, alone or all together, join them. The phase before theirs may then have
  // nothing to do.
  const bool all_join = pays && total_with(-1.f) < kInTilePhaseCost * blocks;
  const float least_gain = all_join ? -INFINITY : -kWideningPieceCost;
  const auto wanted = [&](int seq) -> WidenedKeys {
    const Batch::Sequence s = batch[seq];
    const Tile all = tile_of(a, seq, s, 0, max(s.rows, 1));
    WidenedKeys keys{all.kv_begin, all.kv_end, 0, 0};
    if (gain(seq) > least_gain) keys.num_heads = min(heads, room / keys.runs_per_head());
    return keys;
  };
  const auto runs_of = [&](int seq) {
    const WidenedKeys keys = wanted(seq);
    return int64_t{keys.num_heads} * keys.runs_per_head();
  };
  const int64_t total = scan(batch.size(), runs_of, [&](int seq, int64_t before) {
    WidenedKeys keys = wanted(seq);
    keys.first_run = min(before, int64_t{room});
    if (keys.num_heads > 0)
      keys.num_heads = min(keys.num_heads, (room - keys.first_run) / keys.runs_per_head());
    a.view.widened[seq] = keys;
  });
  return min(total, int64_t{room});
}

}  // namespace fd::cuda
