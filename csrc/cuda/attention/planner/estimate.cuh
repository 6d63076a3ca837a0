// How long a grid takes over its work, in steps of a wide tile.
#pragma once

#include "cuda/attention/planner/tools.cuh"

namespace fd::cuda {

// What a wide piece takes.
struct WideCosts {
  bool hopper;
  float step, piece, cut;

  __device__ static WideCosts of_mma() { return {false, 1.f, kPieceCost, kWideCutCost}; }

  // If every tile widens its own keys, it takes longer over them.
  __device__ static WideCosts of_hopper(const AttentionArgs& a, bool all_widen) {
    const float step = all_widen ? 1.f + widening_tile_cost(a.kernel_dim) : 1.f;
    return {true, step, kHopperPieceCost * step, hopper_cut_cost(a.kernel_dim, a.quantized)};
  }

  // One block of the mma kernel merges a whole tile. Those of the Hopper kernel take a share each.
  __device__ float merge(int count) const {
    if (count == 1) return 0.f;
    return hopper ? kHopperMergeCost + cut / 2 / count + float(count) / merges_per_step(true)
                  : count;
  }
};

struct QueueLoad {
  int pieces;
  float steps, shortest, longest;  // of all pieces, and of one

  // Blocks idle while the last pieces run, which are the short ones.
  __device__ float time_on(int blocks) const {
    const int idle = ceil_div(pieces, blocks) * blocks - pieces;
    return fmaxf(longest, (steps + idle * shortest) / blocks);
  }
};

struct LineLoad {
  float steps;    // of all blocks together
  float reading;  // the least time in which memory can give its keys
  float ending;   // what each of its blocks takes besides
  int abreast;    // its blocks are a multiple of this

  __device__ static LineLoad none() { return {0.f, 0.f, 0.f, 1}; }

  __device__ float time_on(int blocks) const { return fmaxf(steps / blocks, reading) + ending; }
};

// What the sequences of up to `limit` rows would give the Hopper kernel's line to do.
__device__ inline LineLoad line_load(const AttentionArgs& a, const Batch& batch, int limit) {
  const Schedule& s = a.schedule;
  constexpr int kStepBits = 34;  // one sum counts the tiles, and in these lower bits their steps
  const int64_t sums = sum_over(batch.size(), [&](int seq) -> int64_t {
    const Batch::Sequence own = batch[seq];
    if (own.rows == 0 || own.rows > limit) return 0;
    const Tile tile = tile_of(a, seq, own, 0, own.rows);
    return int64_t{1} << kStepBits | steps_of(tile, log2_of(s.wide_step));
  });
  const float tiles = sums >> kStepBits, steps = sums & (int64_t{1} << kStepBits) - 1;
  const float with_starts = steps + tiles * s.hopper_line().piece_cost;
  return {with_starts * a.cache.num_kv_heads * narrow_step_cost(a.kernel_dim, a.quantized),
          steps * s.wide_step * s.key_bytes / kBytesPerWideStep, kNarrowCutCost,
          s.hopper_line().abreast.value};
}

__device__ inline float wide_steps(const AttentionArgs& a, const Tile& tile) {
  return float(tile.kv_end - tile.kv_begin) / a.schedule.wide_step;
}

// Of a wide sequence's tiles for one KV head, if each takes `start` besides its keys.
__device__ inline float wide_steps(const AttentionArgs& a, int seq, const Batch::Sequence& s,
                                   float start) {
  const float tiles = float(s.rows) / a.schedule.wide[0].rows.value;
  return tiles * (wide_steps(a, tile_of(a, seq, s, s.rows / 2, 1)) + start);
}

// How much sooner the batch ends if the Hopper kernel runs the narrow tiles beside the wide ones,
// than if the mma kernel runs them first. Nothing if none is wide.
__device__ inline float gain_side_by_side(const AttentionArgs& a, const Batch& batch) {
  const int64_t of_one_head = sum_over(batch.size(), [&](int seq) -> int64_t {
    const Batch::Sequence s = batch[seq];
    return s.attends_wide(kNarrowRows) ? ceilf(wide_steps(a, seq, s, kHopperPieceCost)) : 0;
  });
  if (of_one_head == 0) return 0.f;
  const LineLoad line = line_load(a, batch, kNarrowRows);
  const float wide = float(of_one_head) * a.cache.num_kv_heads, blocks = a.schedule.wide_blocks;
  const float in_turn = line.reading + own_phase_cost(a.quantized) + wide / blocks;
  return in_turn - fmaxf(line.reading, (line.steps + wide) / blocks);
}

// Positive floats order as their bits do. The lowest five give way to an index.
__device__ inline uint32_t ranked(float time, int index) {
  return (__float_as_uint(time) & ~31u) | index;
}

struct Division {
  float time;
  int line_blocks;
};

// A line that takes all blocks gives them back.
__device__ inline int queue_blocks(int blocks, int line_blocks) {
  return line_blocks < blocks ? blocks - line_blocks : blocks;
}

// The line waits for memory and the queue for the tensor cores, so they mostly end soonest side by
// side. Each lane of a warp tries one number of blocks for the line. The last gives it them all,
// and the queue follows.
__device__ inline Division divide_blocks(int blocks, const QueueLoad& queue, const LineLoad& line) {
  if (line.steps == 0.f) return {queue.time_on(blocks), blocks};
  const int own = max(blocks * (lane_id() + 1) / (32 * line.abreast), 1) * line.abreast;
  const float narrow = line.time_on(own), wide = queue.time_on(queue_blocks(blocks, own));
  // Among equals, the line gets the blocks that the queue can spare.
  const float time = (own < blocks ? fmaxf(narrow, wide) : narrow + wide) + line.steps / own / 32;
  const uint32_t best = __reduce_min_sync(kAllLanes, ranked(time, lane_id()));
  return {__uint_as_float(best & ~31u), __shfl_sync(kAllLanes, own, best % 32)};
}

}  // namespace fd::cuda
