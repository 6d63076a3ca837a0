// Wide tiles: a queue of pieces. Tiles are cut or sorted only if they are too few or too unequal
// to keep every block busy.
#pragma once

#include "cuda/attention/planner/estimate.cuh"

namespace fd::cuda {

// The tiles are PlanView::queue_tiles.
class Queue {
 public:
  // At most `max_count` pieces to a tile, and `max_cut` pieces of cut tiles in all. `line` is what
  // else the `blocks` have to do.
  __device__ Queue(const AttentionArgs& a, int num_tiles, int blocks, int step, int max_count,
                   int max_cut, WideCosts costs, LineLoad line = LineLoad::none())
      : a_(a), tiles_(a.view.queue_tiles), num_tiles_(num_tiles), shift_(log2_of(step)) {
    const int most = piece_steps_ = longest(tiles_, num_tiles_, shift_);
    const int64_t steps = total_steps();
    if (steps >= int64_t{kUncutWaves} * blocks * most) {
      line_blocks_ = divide_blocks(blocks, {0, steps * costs.step, 0.f, 0.f}, line).line_blocks;
      return;
    }
    // Each warp tries one length of the pieces. Half of them cut the longest tile into 1 to 16, and
    // the others go up from the length that would fill the grid once. Where those fall among the
    // first 16, the estimate can tell them apart only if no block gets a second piece.
    static_assert(kPlannerThreads / 32 == 32);
    const int64_t even = max(ceil_div(steps, blocks), ceil_div(int64_t{most}, max_count));
    const auto length_of = [&](int warp) -> int {
      const int n = warp % 16;
      return warp < 16 ? ceil_div(most, n + 1) : min(even + n + even * n * n / 64, int64_t{most});
    };
    const int warp = threadIdx.x / 32;
    piece_steps_ = length_of(warp);
    const int count = ceil_div(most, piece_steps_);
    const QueueLoad tried = load(costs, count <= max_count ? max_cut : 0);
    Division own = divide_blocks(blocks, tried, line);
    if (warp >= 16 && count <= 16 && tried.pieces > blocks) own.time = INFINITY;
    if (count > 1 && line.steps > 0.f) {
      const int waves = ceil_div(tried.pieces, queue_blocks(blocks, own.line_blocks));
      own.time += (waves - 1) * kCutWaveCost * costs.cut;
    }
    __shared__ int line_blocks[32];
    if (lane_id() == 0) line_blocks[warp] = own.line_blocks;
    const int best = block_min(ranked(own.time + costs.merge(count), warp)) % 32;
    piece_steps_ = length_of(best);
    line_blocks_ = line_blocks[best];
    if (steps < int64_t{kSortedWaves} * blocks * most) sort(costs, line.steps > 0.f ? 1 : blocks);
  }

  __device__ int line_blocks() const { return line_blocks_; }

  __device__ int count_for(const Tile& tile) const {
    return ceil_div(steps_of(tile, shift_), piece_steps_);
  }

  // Writes the pieces from queue[first] on and returns their number. place(piece, earlier) gives
  // each its scratch, where `earlier` counts the pieces of the cut tiles before its own.
  template <typename Place>
  __device__ int write_pieces(int first, Place place) const {
    const int heads = a_.cache.num_kv_heads;
    const auto both_counts = [&](int i) {
      const int64_t count = count_for(tiles_[i]);
      return (count > 1 ? count << 32 | count : count) * tiles_[i].heads.count;
    };
    const int64_t total =
        scan(num_tiles_, both_counts, [&](int i, int64_t start) { tiles_[i].start = start; });
    for (int unit = threadIdx.x; unit < num_tiles_ * heads; unit += kPlannerThreads) {
      const Tile tile = tiles_[unit / heads];
      const int head = unit % heads, count = count_for(tile), steps = steps_of(tile, shift_);
      if (head >= tile.heads.count) continue;
      const auto cut = [&](int i) { return steps / count * i + steps % count * i / count; };
      for (int i = 0; i < count; ++i) {
        Piece piece = piece_of(tile, tile.heads.first + head, shift_, cut(i), cut(i + 1));
        piece.index = i;
        piece.count = count;
        place(piece, int(tile.start >> 32) + head * count);
        a_.view.queue[first + int(tile.start) + i * tile.heads.count + head] = piece;
        clear_counters(a_, piece);
      }
    }
    __syncthreads();
    return int(total);
  }

 private:
  __device__ int64_t total_steps() const {
    const auto steps = [&](int i) {
      return int64_t{steps_of(tiles_[i], shift_)} * tiles_[i].heads.count;
    };
    return sum_over(num_tiles_, steps);
  }

  // Longest first, so that the blocks end together. But the pieces beyond whole waves, which are
  // the shortest, go in front: their blocks then have time for one more.
  __device__ void sort(const WideCosts& costs, int wave) const {
    static_assert(kMostSortedTiles <= kPlannerThreads);
    if (num_tiles_ > kMostSortedTiles) return;
    auto& [times, pieces] = PairTable::of_block();
    const int own = threadIdx.x;
    const Tile tile = tiles_[min(own, num_tiles_ - 1)];
    const int count = count_for(tile);
    times[own] = ceil_div(steps_of(tile, shift_), count) + (count > 1) * costs.cut;
    pieces[own] = count * tile.heads.count;
    __syncthreads();
    if (__syncthreads_and(times[own] == times[0])) return;
    int place = 0, ahead = 0, all = 0;  // tiles before this one, their pieces, and all pieces
    const int others = own < num_tiles_ ? num_tiles_ : 0;
#pragma unroll 8
    for (int i = 0; i < others; ++i) {
      if (times[i] + (i < own) > times[own]) ++place, ahead += pieces[i];
      all += pieces[i];
    }
    const int shortest = __syncthreads_count(all > wave && ahead + pieces[own] > all - all % wave);
    if (own < num_tiles_) tiles_[(place + shortest) % num_tiles_] = tile;
    __syncthreads();
  }

  // With pieces of at most piece_steps_. Over `max_cut` pieces of cut tiles rule that out.
  __device__ QueueLoad load(const WideCosts& costs, int max_cut) const {
    int64_t pieces = 0, cut = 0;
    float steps = 0.f;
    float shortest = INFINITY;
    for (int i = lane_id(); i < num_tiles_; i += 32) {
      const int own = count_for(tiles_[i]), heads = tiles_[i].heads.count;
      pieces += int64_t{own} * heads;
      cut += own > 1 ? int64_t{own} * heads : 0;
      const float time = steps_of(tiles_[i], shift_) * costs.step;
      steps += time * heads;
      shortest = fminf(shortest, __fdividef(time, own) + (own > 1) * costs.cut);
    }
    for (int lanes = 16; lanes > 0; lanes /= 2) steps += __shfl_xor_sync(kAllLanes, steps, lanes);
    pieces = warp_sum(pieces), cut = warp_sum(cut);
    shortest = __uint_as_float(__reduce_min_sync(kAllLanes, __float_as_uint(shortest)));
    const float longest = piece_steps_ * costs.step + (cut > 0 && costs.hopper ? costs.cut : 0.f);
    return {int(pieces), steps + pieces * costs.piece + cut * costs.cut, shortest + costs.piece,
            cut > max_cut ? INFINITY : longest + costs.piece};
  }

  const AttentionArgs& a_;
  Tile* tiles_;
  int num_tiles_, shift_, piece_steps_, line_blocks_;
};

}  // namespace fd::cuda
