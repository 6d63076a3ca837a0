// Narrow tiles: one line of steps, cut into equal shares.
#pragma once

#include "cuda/attention/planner_tools.cuh"

namespace fd::cuda {

class Line {
 public:
  __device__ Line(const AttentionArgs& a, int num_tiles)
      : a_(a),
        tiles_(a.view.narrow_tiles),
        num_tiles_(num_tiles),
        heads_(a.cache.num_kv_heads),
        blocks_(a.schedule.mma_blocks),
        shift_(log2_of(a.deterministic ? kSegmentTokens : a.schedule.mma_step)),
        lead_(a.deterministic             ? 0
              : a.cache.dtype == FD_UINT8 ? kFp8PieceCost
                                          : kPieceCost) {
    lay_out();
    const int most = longest(tiles_, num_tiles_, shift_);
    // Shorter shares than this would take longer to merge than they save.
    const int least =
        a.deterministic ? 1 : max(kMinShareSteps, int(sqrtf(most / kNarrowMergesPerStep)));
    share_ = max(ceil_div(length_, blocks_), int64_t{least});
    if (units() <= blocks_) try_one_piece_per_block(least);
    if (!padded_ && length_ == int64_t{units()} * (most + lead_)) try_whole_tiles(most + lead_);
  }

  // `prefix_rows` is the number of rows of one KV head that have a shared prefix.
  __device__ void write_pieces(int prefix_rows) const {
    for (int i = threadIdx.x; i < blocks_ + units(); i += kPlannerThreads) {
      const Piece piece = i < blocks_
                              ? first_of_block(i, prefix_rows)
                              : cut((i - blocks_) / heads_, (i - blocks_) % heads_, 0, prefix_rows);
      a_.view.narrow[i] = piece;
      if (piece.num_rows > 0) clear_counters(a_, piece);
    }
  }

 private:
  // A unit is a tile of one KV head. On the line it takes `lead_` for its set-up, then its steps.
  __device__ int units() const { return num_tiles_ * heads_; }

  __device__ int span(const Tile& tile) const {
    const int steps = steps_of(tile, shift_);
    return padded_ ? ceil_div(steps, int(share_)) * int(share_) : lead_ + steps;
  }

  __device__ void lay_out() {
    length_ = scan(
        num_tiles_, [&](int i) { return int64_t{span(tiles_[i])} * heads_; },
        [&](int i, int64_t start) { tiles_[i].start = start; });
  }

  // In a small batch a block's second piece costs more than a slightly longer share. Each warp
  // tries one length.
  __device__ void try_one_piece_per_block(int least) {
    const int shortest = max(least, int(ceil_div(length_ - units() * lead_, blocks_)));
    const int share = shortest + threadIdx.x / 32 * (1 + shortest / 256);
    int pieces = 0;
    for (int i = lane_id(); i < num_tiles_; i += 32) {
      pieces += ceil_div(steps_of(tiles_[i], shift_), share);
    }
    const bool fits = __reduce_add_sync(kAllLanes, pieces) * heads_ <= blocks_;
    const uint32_t best = block_min(fits ? share : UINT32_MAX);
    if (best > share_ + share_ / 16 + 2 * lead_) return;
    share_ = best;
    lead_ = 0;
    padded_ = true;
    lay_out();
  }

  // With equal tiles, a slightly longer share may need no cuts at all.
  __device__ void try_whole_tiles(int span) {
    const int64_t whole = ceil_div(share_, span) * span;
    if (whole <= share_ + share_ / 24) share_ = whole;
  }

  __device__ Piece first_of_block(int block, int prefix_rows) const {
    const int64_t position = block * share_;
    if (position >= length_) return {};
    const int i = last_starting_by(position, num_tiles_, [&](int i) { return tiles_[i].start; });
    return cut(i, (position - tiles_[i].start) / span(tiles_[i]), block, prefix_rows);
  }

  // The part of a unit that falls to `block`; its first part if `block` comes before it.
  __device__ Piece cut(int tile_index, int kv_head, int block, int prefix_rows) const {
    const Tile tile = tiles_[tile_index];
    const int steps = steps_of(tile, shift_);
    const int64_t begin = tile.start + int64_t{kv_head} * span(tile) + lead_;
    const int first = begin / share_, last = (begin + steps - 1) / share_;
    block = max(block, first);
    const int from = max(block * share_ - begin, int64_t{0});
    const int to = min((block + 1) * share_ - begin, int64_t{steps});
    Piece piece = piece_of(tile, kv_head, shift_, from, to);

    const int following = tile_index * heads_ + kv_head + 1;
    if (following < units() && begin + span(tile) < (block + 1) * share_) {
      piece.next = blocks_ + following;
    }
    // At most one cut tile starts in a block, so that block names its scratch.
    piece.index = a_.deterministic ? from : block - first;
    piece.count = a_.deterministic ? steps : last - first + 1;
    const int run = a_.schedule.run_per_unit ? following - 1
                    : first < last           ? first
                                             : blocks_ + first;
    piece.partial = run * a_.schedule.narrow_run_rows;
    piece.partial_stride = tile.num_rows;
    piece.prefix_count = from == 0 ? tile.prefix_count : 0;
    piece.prefix_partial =
        a_.schedule.shared_partial + kv_head * prefix_rows + tile.prefix_token * a_.group;
    return piece;
  }

  const AttentionArgs& a_;
  Tile* tiles_;
  int num_tiles_, heads_, blocks_, shift_, lead_;
  bool padded_ = false;  // every unit starts a share
  int64_t length_, share_;
};

}  // namespace fd::cuda
